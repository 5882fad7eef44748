// out = c x + (the sum of the biases), with c from the dot products of x and each weight; see api/cross.h.
//
// Bound by memory. Threads split the batch and take a few samples at a time, which stay in cache between the
// dot products and the write. The backward computes the dot products again.
#include "api/cross.h"

#include "cpu/common/gemm.h"
#include "cpu/common/padded.h"
#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

constexpr int64_t kForwardSamples = 6, kBackwardSamples = 24;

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
        prefixes(runtime.scratch<T>((count + 1) * wide + count)),
        offsets(prefixes + (count + 1) * wide) {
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

// A later sample, so that its reads overlap the work on this one.
void fetch_ahead(const Cross& call, Input tensor, int64_t b) {
  if (b < call.batch && call.features <= 4096) prefetch(samples(tensor, call.dtype).at(b), 1, call.features);
}

template <class T>
void forward(const CrossForward& call, Runtime& runtime) {
  const Layers<T> layers(call, runtime);
  const int64_t count = layers.count, wide = layers.wide;
  const Workers workers(runtime, ceil_div(call.batch, kForwardSamples), call.batch * wide * (count + 1));
  const Padded<T> xs(workers, call.dtype, kForwardSamples, 1, call.features),
      outs(workers, call.dtype, 1, 1, call.features, call.out, call.batch);
  const auto products = workers.scratch<T>(kForwardSamples * count);
  workers.split([&](Range blocks, int64_t worker) {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = block_of(call.batch, kForwardSamples, block);
      const View<const T> x = xs.read(call.x, batch, worker);

      dots(batch.size(), count, wide, x.data, x.stride, layers.weights, wide, products[worker], count);
      for (int64_t b = 0; b < batch.size(); ++b) {
        const Range one{batch.begin + b, batch.begin + b + 1};
        fetch_ahead(call, call.x, batch.end + b);
        T gain = 1;
        for (int64_t l = 0; l < count; ++l) gain = layers.next_gain(gain, products[worker][b * count + l], l);
        for_vectors<T>(
            1, wide, 0,
            [to = outs.open(call.out, one, worker).data, from = x[b], bias = layers.prefixes + count * wide,
             gain](int64_t n) { store(to + n, gain * load(from + n) + load(bias + n)); });
        outs.close(call.out, one, worker);
      }
    }
  });
}

// grad_x = gain grad + the sum over l of factors[l] weights[l], up to four layers a pass.
template <class T>
void combine(T* grad_x, T gain, const T* grad, const T* factors, const Layers<T>& layers) {
  for (int64_t first = 0; first < layers.count; first += 4, gain = 1, grad = grad_x) {
    with_count<4>(layers.count - first,
                  [=, wide = layers.wide, w = layers.weights + first * layers.wide]<int Count>() {
                    T factor[Count];
                    unroll<Count>([&](int l) FASTCTR_LAMBDA { factor[l] = factors[first + l]; });
                    for (int64_t n = 0; n < wide; n += kLanes<T>) {
                      Vec<T> sum = gain * load(grad + n);
                      unroll<Count>([&](int l) FASTCTR_LAMBDA { sum += factor[l] * load(w + l * wide + n); });
                      store(grad_x + n, sum);
                    }
                  });
  }
}

// A partial sum has L rows for the weights, a row for the sum of grad, and then the gradients of the offsets.
template <class T>
void backward(const CrossBackward& call, Runtime& runtime) {
  const Layers<T> layers(call, runtime);
  const int64_t count = layers.count, wide = layers.wide, offsets_wide = round_up(count, kLanes<T>);
  const int64_t size = call.grad_weights || call.grad_biases ? (count + 1) * wide + offsets_wide : 0;
  const Partials<T> partials(runtime, size, ceil_div(call.batch, kBackwardSamples), Budget::whole_parts);
  const Workers workers(runtime, partials.parts(), 3 * call.batch * wide * (count + 1));
  const auto stage = [&] { return Padded<T>(workers, call.dtype, kBackwardSamples, 1, call.features); };
  const Padded<T> xs = stage(), grads = stage(),
                  grad_xs(workers, call.dtype, 1, 1, call.features, call.grad_x, call.batch);
  const auto smalls = workers.scratch<T>(kBackwardSamples * count + count + offsets_wide);
  const auto runs = workers.scratch<T>(size);
  T ones[kBackwardSamples];
  std::fill_n(ones, kBackwardSamples, T{1});

  workers.split([&](Range parts, int64_t worker) {
    // A sample's dot products, and then in their place their gradients.
    T *products = smalls[worker], *gains = products + kBackwardSamples * count, *grad_offsets = gains + count;
    for (int64_t part = parts.begin; part < parts.end; ++part) {
      const Range blocks = partials.blocks(part);
      std::fill_n(partials[part], size, T{});
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        // The first run of blocks adds to the part's sum, and each later one to a sum of its own.
        const int64_t done = block - blocks.begin;
        T* partial = done < kSumRun ? partials[part] : runs[worker];
        if (done >= kSumRun && done % kSumRun == 0) std::fill_n(partial, size, T{});
        const Range batch = block_of(call.batch, kBackwardSamples, block);
        const View<const T> x = xs.read(call.x, batch, worker), grad = grads.read(call.grad, batch, worker);

        dots(batch.size(), count, wide, x.data, x.stride, layers.weights, wide, products, count);
        std::fill_n(grad_offsets, offsets_wide, T{});
        for (int64_t b = 0; b < batch.size(); ++b) {
          fetch_ahead(call, call.x, batch.end + b);
          T *product = products + b * count, gain = 1, grad_gain = dot(wide, x[b], grad[b]);
          for (int64_t l = 0; l < count; ++l) gain = layers.next_gain(gains[l] = gain, product[l], l);
          for (int64_t l = count - 1; l >= 0; --l) {
            grad_offsets[l] += grad_gain;
            grad_gain *= 1 + std::exchange(product[l], grad_gain * gains[l]);
          }
          if (!call.grad_x) continue;
          const Range one{batch.begin + b, batch.begin + b + 1};
          combine(grad_xs.open(call.grad_x, one, worker).data, gain, grad[b], product, layers);
          fetch_ahead(call, call.grad, one.end + 1);
          grad_xs.close(call.grad_x, one, worker);
        }
        if (call.grad_weights)
          gemm(count, wide, batch.size(), transposed<T>(products, count), x.data, x.stride, partial, wide,
               true);
        if (call.grad_biases)
          gemm<T>(1, wide, batch.size(), {ones, 0}, grad.data, grad.stride, partial + count * wide, wide,
                  true);
        if (size) add_to(partial + (count + 1) * wide, grad_offsets, offsets_wide);
        if (done >= kSumRun && (block + 1 == blocks.end || (done + 1) % kSumRun == 0))
          add_to(partials[part], partial, size);
      }
    }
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
