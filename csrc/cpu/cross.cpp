// out = c x + (the sum of the biases), with c from the dot products of x and each weight; see api/cross.h.
//
// Bound by memory. Threads split the batch and take a few samples at a time, which stay in cache between the
// dot products and the write. The backward computes the dot products again.
#include "api/cross.h"

#include "cpu/common/first_lanes.h"
#include "cpu/common/gemm.h"
#include "cpu/common/partials.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::cross;

// What the parameters come to, for any sample.
template <class T>
struct Layers {
  int64_t count, wide;
  const T* weights;  // [L,wide]
  T* prefixes;       // [L+1,wide]: the sum of the biases before each layer, and of them all
  T* offsets;        // [L]

  Layers(const Cross& call, Runtime& runtime)
      : count(call.layers),
        wide(round_up(call.features, kLanes<T>)),
        weights(padded_parameter<T>(runtime, call.weights, call.dtype, count, call.features)),
        prefixes(runtime.scratch<T>((count + 1) * wide)),
        offsets(runtime.scratch<T>(count)) {
    std::fill_n(prefixes, (count + 1) * wide, T{});
    copy({prefixes + wide, wide}, {call.biases, call.features, call.dtype}, count, call.features);
    for (int64_t l = 0; l < count; ++l) {
      offsets[l] = dot<T>(wide, prefixes + l * wide, weights + l * wide);
      add_to(prefixes + (l + 1) * wide, prefixes + l * wide, wide);
    }
  }

  // The c after layer l, from the one before and x . weights[l].
  T next_gain(T gain, T product, int64_t l) const { return gain * (1 + product) + offsets[l]; }
};

// Writes the rows of an output in order. Streamed rows of whole cache lines leave one by one, so that the
// writes overlap the work on the next. Others wait for the rest of their block.
template <class T>
class RowWriter {
 public:
  RowWriter(const Workers& workers, Output tensor, const Blocks& shape)
      : rows_(workers, tensor, shape), length_(shape.columns) {}

  // Sample b of a block is value(n), the vector from element n on.
  template <class Value>
  FASTCTR_INLINE void write(Range batch, int64_t b, int64_t worker, const Value& value) const {
    const int64_t sample = batch.begin + b, length = length_;
    const Range together = length % kLine<T> == 0 ? Range{sample, sample + 1} : batch;
    T* row = rows_.open(together, worker)[sample - together.begin];
    int64_t n = 0;
    for (; n + kLanes<T> < length; n += kLanes<T>) store(row + n, value(n));
    FirstLanes<T>(length - n).store(row + n, value(n));
    if (sample + 1 == together.end) rows_.close(together, worker);
  }

 private:
  StagedOutput<T> rows_;
  int64_t length_;
};

template <class T>
void forward(const CrossForward& call, Runtime& runtime) {
  const Layers<T> layers(call, runtime);
  const int64_t count = layers.count, wide = layers.wide, features = call.features;
  const Blocks shape{call.dtype, call.batch, std::min(call.batch, kForwardSamples), 1, features};
  const Workers workers(runtime, shape.count(), call.batch * wide * (count + 1));
  const StagedInput<T> xs(workers, call.x, shape);
  const RowWriter<T> outs(workers, call.out, shape);
  const auto products = workers.scratch<T>(shape.most * count);
  workers.split([&](Range blocks, int64_t worker) {
    Lookahead ahead;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = shape.block(block);
      const View<const T> x = xs.read(batch, worker);
      ahead.start(shape.block(block + 1));
      ahead.add(call.x, call.dtype, features);

      dots(batch.size(), count, features, x.data, x.stride, layers.weights, wide, products[worker], count);
      for (int64_t b = 0; b < batch.size(); ++b) {
        ahead.advance(1);
        T gain = 1;
        for (int64_t l = 0; l < count; ++l) gain = layers.next_gain(gain, products[worker][b * count + l], l);
        outs.write(batch, b, worker, [from = x[b], bias = layers.prefixes + count * wide, gain](int64_t n) {
          return gain * load(from + n) + load(bias + n);
        });
      }
    }
  });
}

// grad_x = gain grad + the sum over l of factors[l] weights[l], up to four layers a pass. All but the last
// pass go into `spare`, and the last to write(value).
template <class T, class Write>
void combine(T gain, const T* grad, const T* factors, const Layers<T>& layers, T* spare, const Write& write) {
  const int64_t wide = layers.wide;
  for (int64_t first = 0; first < layers.count; first += 4) {
    with_count<4>(layers.count - first, [=, w = layers.weights + first * wide]<int Count>() {
      T factor[Count];
      unroll<Count>([&](int l) FASTCTR_LAMBDA { factor[l] = factors[first + l]; });
      const auto value = [&](int64_t n) FASTCTR_LAMBDA {
        Vec<T> sum = gain * load(grad + n);
        unroll<Count>([&](int l) FASTCTR_LAMBDA { sum += factor[l] * load(w + l * wide + n); });
        return sum;
      };
      if (first + Count == layers.count) return write(value);
      for (int64_t n = 0; n < wide; n += kLanes<T>) store(spare + n, value(n));
    });
    gain = 1;
    grad = spare;
  }
}

// Back through the layers' scalars, for one sample. Its dot products give way to their gradients, and those
// of the offsets are added to. `gains` is room for the gain before each layer. Returns the gain after the
// last.
template <class T>
T through_gains(const Layers<T>& layers, T grad_gain, T* products, T* grad_offsets, T* gains) {
  T gain = 1;
  for (int64_t l = 0; l < layers.count; ++l) {
    gains[l] = gain;
    gain = layers.next_gain(gain, products[l], l);
  }
  for (int64_t l = layers.count - 1; l >= 0; --l) {
    const T product = products[l];
    grad_offsets[l] += grad_gain;
    products[l] = grad_gain * gains[l];
    grad_gain *= 1 + product;
  }
  return gain;
}

// A partial sum has L rows for the weights, a row for the sum of grad, and then the gradients of the offsets.
template <class T>
void backward(const CrossBackward& call, Runtime& runtime) {
  const Layers<T> layers(call, runtime);
  const int64_t count = layers.count, wide = layers.wide, offsets_wide = round_up(count, kLanes<T>);
  const int64_t features = call.features;
  const int64_t size = call.grad_weights || call.grad_biases ? (count + 1) * wide + offsets_wide : 0;
  const Blocks shape{call.dtype, call.batch, std::min(call.batch, kBackwardSamples), 1, features};
  const Partials<T> partials(runtime, size, shape.count(), Budget::whole_parts);
  const Workers workers(runtime, partials.parts(), 3 * call.batch * wide * (count + 1));
  const StagedInput<T> xs(workers, call.x, shape), grads(workers, call.grad, shape);
  const auto all_products = workers.scratch<T>(shape.most * count), gains = workers.scratch<T>(count);
  const auto all_grad_offsets = workers.scratch<T>(offsets_wide), runs = workers.scratch<T>(size);
  const RowWriter<T> grad_xs(workers, call.grad_x, shape);
  const auto spares = workers.scratch<T>(count > 4 ? wide : 0);
  const T one = 1;

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    T *products = all_products[worker], *grad_offsets = all_grad_offsets[worker];
    Lookahead ahead;
    partials.for_blocks(hand, [&](const auto& step) {
      const int64_t part = step.part, block = step.block;
      // The first run of blocks adds to the part's sum, and each later one to a sum of its own.
      const Range blocks = partials.blocks(part), batch = shape.block(block);
      const int64_t done = block - blocks.begin;
      T* partial = done < kSumRun ? partials[part] : runs[worker];
      if (done % kSumRun == 0) std::fill_n(partial, size, T{});
      const View<const T> x = xs.read(batch, worker), grad = grads.read(batch, worker);
      ahead.start(shape.block(step.next));
      ahead.add(call.x, call.dtype, features);
      ahead.add(call.grad, call.dtype, features);

      dots(batch.size(), count, features, x.data, x.stride, layers.weights, wide, products, count);
      std::fill_n(grad_offsets, offsets_wide, T{});
      for (int64_t b = 0; b < batch.size(); ++b) {
        ahead.advance(wide / kLanes<T> * (count + 2));
        T* factors = products + b * count;
        const T gain =
            through_gains(layers, dot(features, x[b], grad[b]), factors, grad_offsets, gains[worker]);
        if (!call.grad_x) continue;
        combine(gain, grad[b], factors, layers, spares[worker],
                [&](const auto& value) FASTCTR_LAMBDA { grad_xs.write(batch, b, worker, value); });
      }
      if (call.grad_weights) {
        gemm(count, wide, batch.size(), transposed<T>(products, count), x.data, x.stride, partial, wide,
             {.add = true, .ahead = &ahead});
      }
      if (call.grad_biases) {
        gemm<T>(1, wide, batch.size(), {&one, 0, 0}, grad.data, grad.stride, partial + count * wide, wide,
                {.add = true, .ahead = &ahead});
      }
      if (size) add_to(partial + (count + 1) * wide, grad_offsets, offsets_wide);
      if (done >= kSumRun && (block + 1 == blocks.end || (done + 1) % kSumRun == 0))
        add_to(partials[part], partial, size);
    });
  });
  if (!size) return;

  // offset[l] = prefix[l] . weights[l] passes its gradient on to that weight, and to the biases before it.
  T *grad_weights = partials.total(), *grad_bias = grad_weights + count * wide;
  for (int64_t l = count - 1; l >= 0; --l) {
    if (call.grad_biases)
      copy(Target{call.grad_biases, call.features, call.dtype}.at(l), {grad_bias, 0}, 1, call.features);
    const T grad_offset = grad_bias[wide + l];
    add_to(grad_weights + l * wide, layers.prefixes + l * wide, wide, grad_offset);
    add_to(grad_bias, layers.weights + l * wide, wide, grad_offset);
  }
  if (call.grad_weights)
    copy({call.grad_weights, call.features, call.dtype}, {grad_weights, wide}, count, call.features);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(CrossForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(CrossBackward, backward<Real<S>>)
