// A CIN layer that pools first, with D long beside F; plan.h has the scheme.
//
// Turning hidden on its side would then cost more than its few products. So the lanes lie along D, where the
// tensors are, and the pooled products z, [samples,T], meet W as the input of a plain linear layer. Threads
// split the batch.
#include "cpu/cin/plan.h"
#include "cpu/common/partials.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

struct Shapes {
  int64_t terms;
  Blocks hidden, x;

  explicit Shapes(const CinLayer& layer)
      : terms(layer.in_maps * layer.fields),
        hidden{layer.dtype, layer.batch, most_samples(layer), layer.in_maps, layer.dim},
        x{layer.dtype, layer.batch, hidden.most, layer.fields, layer.dim} {}

  static int64_t most_samples(const CinLayer& layer) {
    const int64_t fitting = ceil_div(kLargeScratch / kMostParts, (layer.in_maps + layer.fields) * layer.dim);
    return std::min({layer.batch, fitting, tuning::cin::kLongRowSamples});
  }
};

int64_t work_of(const CinLayer& layer) {
  return layer.batch * layer.in_maps * (layer.fields * (layer.dim + layer.out_maps) + layer.dim);
}

// z[b,(k,f)] = hidden[b,k] . x[b,f], for the samples from b = 0 to `count`.
template <class T>
void pooled_products(const CinLayer& layer, View<const T> hidden, View<const T> x, int64_t count, View<T> z) {
  for (int64_t b = 0; b < count; ++b)
    dots(layer.in_maps, layer.fields, layer.dim, hidden[b], layer.dim, x[b], layer.dim, z[b], layer.fields);
}

}  // namespace

template <class T>
void forward_long_rows(const CinLayerForward& call, Runtime& runtime) {
  const Shapes shapes(call);
  const int64_t maps = call.out_maps, terms = shapes.terms;
  const T* weight = real_parameter<T>(runtime, call.weight, call.dtype, maps * terms);
  const T* bias = real_parameter<T>(runtime, call.bias, call.dtype, maps);
  const Workers workers(runtime, shapes.x.count(), work_of(call));
  const StagedInput<T> hiddens(workers, call.hidden, shapes.hidden), xs(workers, call.x, shapes.x);
  const auto zs = workers.scratch<T>(shapes.x.most * terms), ys = workers.scratch<T>(shapes.x.most * maps);
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = shapes.x.block(block);
    T* y = ys[worker];
    pooled_products<T>(call, hiddens.read(batch, worker), xs.read(batch, worker), batch.size(),
                       {zs[worker], terms});
    dots(batch.size(), maps, terms, zs[worker], terms, weight, terms, y, maps);
    for (int64_t b = 0; bias && b < batch.size(); ++b) {
      for (int64_t h = 0; h < maps; ++h) y[b * maps + h] += bias[h] * call.dim;
    }
    copy(samples(call.pooled, call.dtype).at(batch.begin), {y, maps}, batch.size(), maps);
  });
}

template <class T>
void backward_long_rows(const CinLayerBackward& call, Runtime& runtime) {
  const Shapes shapes(call);
  const int64_t maps = call.out_maps, fields = call.fields, dim = call.dim, most = shapes.x.most;
  const int64_t wide = round_up(shapes.terms, kLanes<T>);
  const T* weight = padded_parameter<T>(runtime, call.weight, call.dtype, maps, shapes.terms);
  const Partials<T> partials(runtime, call.grad_weight ? maps * wide : 0, shapes.x.count(),
                             Budget::whole_parts,
                             std::clamp<int64_t>(shapes.x.count() / 2, 1, tuning::cin::kLeastLongRowBlocks));
  const Workers workers(runtime, partials.parts(), 3 * work_of(call));
  const StagedInput<T> hiddens(workers, call.hidden, shapes.hidden), xs(workers, call.x, shapes.x);
  const StagedOutput<T> grad_hiddens(workers, call.grad_hidden, shapes.hidden),
      grad_xs(workers, call.grad_x, shapes.x);
  const auto zs = workers.scratch<T>(most * wide), dys = workers.scratch<T>(most * maps);

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    T *z = zs[worker], *dy = dys[worker];
    partials.for_blocks(hand, [&](const auto& step) {
      const Range batch = shapes.x.block(step.block);
      const int64_t count = batch.size();
      const View<const T> hidden = hiddens.read(batch, worker), x = xs.read(batch, worker);
      copy({dy, maps}, samples(call.grad_pooled, call.dtype).at(batch.begin), count, maps);
      if (call.grad_weight) {
        zero(z + wide - kLanes<T>, wide, count, kLanes<T>);
        pooled_products<T>(call, hidden, x, count, {z, wide});
        gemm(maps, wide, count, transposed<T>(dy, maps), z, wide, partials[step.part], wide,
             {.add = step.add});
      }
      if (!call.grad_hidden && !call.grad_x) return;
      T* dz = z;  // a sample's is [K,F]
      gemm<T>(count, wide, maps, {dy, maps}, weight, wide, dz, wide);
      if (call.grad_hidden) {
        const View<T> du = grad_hiddens.open(batch, worker, call.add_to_hidden);
        gemm<T>(call.in_maps, dim, fields, {dz, fields}, x.data, dim, du.data, dim,
                {call.add_to_hidden, {count, wide, x.stride, du.stride}});
        grad_hiddens.close(batch, worker);
      }
      if (call.grad_x) {
        const View<T> dx = grad_xs.open(batch, worker, call.add_to_x);
        gemm(fields, dim, call.in_maps, transposed<T>(dz, fields), hidden.data, dim, dx.data, dim,
             {call.add_to_x, {count, wide, hidden.stride, dx.stride}});
        grad_xs.close(batch, worker);
      }
    });
  });
  if (call.grad_weight)
    partials.store_total({call.grad_weight, shapes.terms, call.dtype}, maps, shapes.terms, wide);
  if (!call.grad_bias) return;
  T* sums = runtime.scratch<T>(maps);
  sum_rows({sums, 0}, samples(call.grad_pooled, call.dtype), call.batch, maps);
  for (int64_t h = 0; h < maps; ++h) sums[h] *= dim;
  copy({call.grad_bias, 0, call.dtype}, {sums, 0}, 1, maps);
}

template decltype(forward_long_rows<float>) forward_long_rows<float>;
template decltype(forward_long_rows<double>) forward_long_rows<double>;
template decltype(backward_long_rows<float>) backward_long_rows<float>;
template decltype(backward_long_rows<double>) backward_long_rows<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
