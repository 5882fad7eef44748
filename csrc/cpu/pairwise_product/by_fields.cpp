// The route `by_fields` of pairwise_product: u_i = x_i W_i for a block of samples, and then out = u_i * x_j.
//
// The lanes lie along D, and in scratch each field is filled up to whole vectors. Threads split the batch. A
// sample's pairs go by in slabs, in the order in which they lie in memory. The backward sums du_i and
// grad_x_j from them, and then for the block:
//
//   grad_x_i += du_i W_i^T        grad_W_i = x_i^T du_i
#include "cpu/pairwise_product/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::product;

template <class T>
struct Plan {
  const PairwiseProduct& call;
  Pairs pairs;
  int64_t dim, wide, sample;  // in scratch, a field is `wide` long and a sample `sample`
  int64_t matrices, slab_pairs;
  Blocks x, products;
  const T* weight;  // [matrices,D,wide]

  Plan(const PairwiseProduct& call, Runtime& runtime)
      : call(call),
        pairs(pairs_of(call)),
        dim(call.dim),
        wide(round_up(dim, kLanes<T>)),
        sample(call.fields * wide),
        matrices(!call.weight                             ? 0
                 : call.kernel == PairwiseProduct::shared ? 1
                                                          : call.fields - 1),
        slab_pairs(std::max(kSlabElements / dim, call.fields)),
        x{call.dtype, call.batch, std::min(call.batch, kFieldBlockSamples), call.fields, dim},
        products{call.dtype, call.batch, 1, pairs.count(), dim},
        weight(call.weight ? padded_parameter<T>(runtime, call.weight, call.dtype, matrices * dim, dim)
                           : nullptr) {}

  int64_t work() const { return call.batch * (products.length() + (weight ? x.length() * dim : 0)); }
  int64_t block_size() const { return x.most * sample; }
  int64_t projected_size() const { return weight ? block_size() : 0; }

  // From one field's matrix to the next one's.
  int64_t matrix_stride() const { return matrices > 1 ? dim * wide : 0; }

  void gather(T* block, Range batch) const {
    if (dim < wide) zero(block + wide - kLanes<T>, wide, batch.size() * call.fields, kLanes<T>);
    const Source source = samples(call.x, call.dtype).at(batch.begin);
    copy_stack({block, wide}, source.rows_of(dim), call.fields, dim, {batch.size(), sample, source.ld});
  }

  // to_i = from_i M_i for each field but the last, over a block.
  void multiply(T* to, const T* from, const T* by_field, int64_t samples, bool add) const {
    gemm<T>(samples, wide, dim, {from, sample}, by_field, wide, to, sample,
            {.add = add, .repeat = {call.fields - 1, wide, matrix_stride(), wide}});
  }

  // u, which is x itself if there is no W.
  const T* project(T* room, const T* block, int64_t samples) const {
    if (!weight) return block;
    multiply(room, block, weight, samples, /*add=*/false);
    return room;
  }

  // fn(fields i) for each slab of a sample.
  template <class Fn>
  void for_slabs(const Fn& fn) const {
    for (Range rows{0, 0}; rows.end < call.fields - 1;) {
      rows = pairs.slab(rows.end, call.fields - 1, slab_pairs);
      fn(rows);
    }
  }

  // fn(columns) for each strip of D. The last comes first: a product that runs past the end of its pair is
  // then overwritten by the start of the next.
  template <class Fn>
  void for_strips(const Fn& fn) const {
    for (int64_t strip = ceil_div(wide, kStrip<T>) - 1; strip >= 0; --strip)
      fn(block_of(wide, kStrip<T>, strip));
  }

  LaneLayout layout() const { return {1, wide, 0}; }
};

// Each W_i^T, as [D,wide].
template <class T>
const T* transposed_weights(const Plan<T>& plan, Runtime& runtime) {
  const int64_t size = plan.dim * plan.wide;
  T* flipped = runtime.scratch<T>(plan.matrices * size);
  zero(flipped + plan.wide - kLanes<T>, plan.wide, plan.matrices * plan.dim, kLanes<T>);
  transpose_stack({flipped, plan.wide}, {plan.weight, plan.wide}, plan.dim, plan.dim,
                  {plan.matrices, size, size});
  return flipped;
}

// Writes a block's share of grad_W, or adds it. The last field's du is zero, so a shared W may take it too.
template <class T>
void weight_gradient(T* sum, const Plan<T>& plan, const T* x, const T* du, int64_t samples, bool add) {
  const int64_t dim = plan.dim, wide = plan.wide;
  if (plan.call.kernel == PairwiseProduct::shared)
    return gemm(dim, wide, samples * plan.call.fields, transposed(x, wide), du, wide, sum, wide,
                {.add = add});
  gemm(dim, wide, samples, transposed(x, plan.sample), du, plan.sample, sum, wide,
       {.add = add, .repeat = {plan.matrices, wide, wide, dim * wide}});
}

}  // namespace

template <class T>
void forward_by_fields(const PairwiseProductForward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const bool streams = worth_streaming<T>(call.out, plan.products);
  const Workers workers(runtime, plan.x.count(), plan.work());
  const auto xs = workers.scratch<T>(plan.block_size()), us = workers.scratch<T>(plan.projected_size());
  const auto zs = workers.scratch<T>(plan.slab_pairs * plan.dim + kLanes<T>);
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = plan.x.block(block);
    T *x = xs[worker], *z = zs[worker];
    plan.gather(x, batch);
    const T* u = plan.project(us[worker], x, batch.size());
    for (int64_t b = 0; b < batch.size(); ++b) {
      plan.for_slabs([&](Range rows) {
        plan.for_strips([&](Range columns) {
          const int64_t at = b * plan.sample + columns.begin;
          form_products(plan.pairs, rows, plan.layout(), u + at, x + at, z + columns.begin, plan.dim,
                        columns.size());
        });
        const Range terms = plan.pairs.terms(rows);
        const Target out = samples(call.out, call.dtype).at(batch.begin + b, terms.begin * plan.dim);
        if (streams) return stream_copy(static_cast<T*>(out.data), z, terms.size() * plan.dim);
        copy(out, {z, 0}, 1, terms.size() * plan.dim);
      });
    }
  });
}

template <class T>
void backward_by_fields(const PairwiseProductBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const int64_t dim = plan.dim, wide = plan.wide;
  const T* flipped = call.weight && call.grad_x ? transposed_weights(plan, runtime) : nullptr;
  const Partials<T> partials(runtime, call.grad_weight ? plan.matrices * dim * wide : 0, plan.x.count(),
                             Budget::whole_parts, kLeastBlocks);
  const Workers workers(runtime, partials.parts(), 2 * plan.work());
  const auto xs = workers.scratch<T>(plan.block_size()), dxs = workers.scratch<T>(plan.block_size());
  const auto us = workers.scratch<T>(plan.projected_size()), dus = workers.scratch<T>(plan.projected_size());
  const StagedInput<T> grads(workers, call.grad, plan.products);
  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    T *x = xs[worker], *dx = dxs[worker], *du = call.weight ? dus[worker] : dx;
    partials.for_blocks(hand, [&](const auto& step) {
      const Range batch = plan.x.block(step.block);
      plan.gather(x, batch);
      const T* u = plan.project(us[worker], x, batch.size());
      std::fill_n(dx, plan.block_size(), T{});
      if (call.weight) std::fill_n(du, plan.block_size(), T{});
      for (int64_t b = 0; b < batch.size(); ++b) {
        const T* grad = grads.read(plan.products.block(batch.begin + b), worker).data;
        plan.for_slabs([&](Range rows) {
          plan.for_strips([&](Range columns) {
            const int64_t at = b * plan.sample + columns.begin;
            const T* dz = grad + plan.pairs.start(rows.begin) * dim + columns.begin;
            unform_products(plan.pairs, rows, plan.layout(), u + at, x + at, dz, dim, columns.size(), du + at,
                            dx + at);
          });
        });
      }
      if (call.grad_weight) weight_gradient(partials[step.part], plan, x, du, batch.size(), step.add);
      if (!call.grad_x) return;
      if (call.weight) plan.multiply(dx, du, flipped, batch.size(), /*add=*/true);
      const Target grad_x = samples(call.grad_x, call.dtype).at(batch.begin);
      copy_stack(grad_x.rows_of(dim), {dx, wide}, call.fields, dim, {batch.size(), grad_x.ld, plan.sample});
    });
  });
  if (call.grad_weight)
    partials.store_total({call.grad_weight, dim, call.dtype}, plan.matrices * dim, dim, wide);
}

template decltype(forward_by_fields<float>) forward_by_fields<float>;
template decltype(forward_by_fields<double>) forward_by_fields<double>;
template decltype(backward_by_fields<float>) backward_by_fields<float>;
template decltype(backward_by_fields<double>) backward_by_fields<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
