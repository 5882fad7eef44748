// pairwise_bilinear's grad_W, for many samples; plan.h has the formula.
//
// x keeps its own layout. Threads take parts of the batch and groups of rows i. For full matrices the lanes
// lie along (j,d), the later fields side by side, so that none is wasted on a ragged D:
//
//   sums_i [D,(j,d)] = x_i^T [D,samples] times y [samples,(j,d)],   where y = grad[i,j] x_j
//
// A diagonal has the lanes along D, and a scalar's gradient is the sum of a diagonal's.
#include "cpu/common/partials.h"
#include "cpu/common/staged.h"
#include "cpu/pairwise_bilinear/plan.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::bilinear;

// y[b,(t,d)] = grad[b,t] x[b,t,d], for t < count. A field's last vector runs on into the next, which is
// written after it.
template <class T>
void scale_fields(T* y, int64_t ld, View<const T> grad, View<const T> x, int64_t samples, int64_t count,
                  int64_t dim) {
  for (int64_t b = 0; b < samples; ++b) {
    const T *factors = grad[b], *from = x[b];
    T* to = y + b * ld;
    if (dim <= kLanes<T>) {
      for (int64_t t = 0; t < count; ++t) store(to + t * dim, factors[t] * load(from + t * dim));
      continue;
    }
    for (int64_t t = 0; t < count; ++t, from += dim, to += dim) {
      const T factor = factors[t];
      for (int64_t d = 0; d < dim; d += kLanes<T>) store(to + d, factor * load(from + d));
    }
  }
}

// sums, a diagonal, = or += the sum over the samples of grad[b] x_i[b] x_j[b].
template <class T>
void diagonal_gradient(T* sums, View<const T> grad, const T* x_i, const T* x_j, int64_t stride,
                       int64_t samples, int64_t wide, bool add) {
  cover_pairs<kLanes<T>>(wide, [&](int64_t d, int64_t second) FASTCTR_LAMBDA {
    Vec<T> sum[2] = {};
    for (int64_t b = 0, at = d; b < samples; ++b, at += stride) {
      unroll<2>([&](int t) FASTCTR_LAMBDA {
        sum[t] += *grad[b] * load(x_i + at + t * second) * load(x_j + at + t * second);
      });
    }
    if (add) unroll<2>([&](int t) FASTCTR_LAMBDA { sum[t] += load(sums + d + t * second); });
    unroll<2>([&](int t) FASTCTR_LAMBDA { store(sums + d + t * second, sum[t]); });
  });
}

template <class T>
void store_gradient(const PairwiseBilinearBackward& call, const BilinearPlan& plan, const T* total,
                    Runtime& runtime) {
  const int64_t dim = call.dim, wide = round_up(dim, kLanes<T>), count = plan.pairs.count();
  const Target grad{call.grad_weight, dim, call.dtype};
  if (!plan.step) return sum_rows(grad.rows_of(1), {total, 1}, dim, 1, count, wide);
  if (!plan.full) return copy(grad, {total, wide}, count, dim);
  Workers(runtime, call.fields - 1, count * dim * dim).deal([&](int64_t i, int64_t) {
    const Range terms = plan.pairs.terms({i, i + 1});
    copy_stack(grad.at(terms.begin * dim), {total + terms.begin * dim * dim, terms.size() * dim}, dim, dim,
               {terms.size(), dim * dim, dim});
  });
}

}  // namespace

template <class T>
void weight_gradient(const PairwiseBilinearBackward& call, Runtime& runtime) {
  const BilinearPlan plan(call);
  const int64_t fields = call.fields, dim = call.dim, wide = round_up(dim, kLanes<T>);
  const int64_t most = std::min({call.batch, kWeightSamples, ceil_div(kLargeScratch / kMostParts, dim)});
  const Blocks shape{call.dtype, call.batch, most, fields, dim};
  const int64_t pair_size = plan.full ? dim * dim : wide;
  const Partials<T> partials(runtime, round_up(plan.pairs.count() * pair_size, kLanes<T>), shape.count(),
                             Budget::grouped, kLeastBlocks);
  const int64_t groups = std::min(partials.groups_for(Workers::worthwhile(runtime, plan.work())), fields);
  const Workers workers(runtime, partials.parts() * groups, plan.work());
  const int64_t slab_pairs = std::max<int64_t>(kWeightColumns / dim, 1),
                ld = padded_ld<T>(slab_pairs * dim + kLanes<T>);
  const StagedInput<T> xs(workers, call.x, shape);
  const auto grads = workers.scratch<T>(most * fields);
  const auto lefts = workers.scratch<T>(plan.full ? most * dim : 0),
             ys = workers.scratch<T>(plan.full ? most * ld : 0);

  workers.deal([&](int64_t task, int64_t worker) {
    const Range rows = plan.pairs.share_rows(groups, task % groups);
    T *left = lefts[worker], *y = ys[worker];
    if (plan.full) std::fill_n(y, most * ld, T{});
    const Range blocks = partials.blocks(task / groups);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const bool add = block > blocks.begin;
      const Range batch = shape.block(block);
      const View<const T> x = xs.read(batch, worker);
      for (int64_t i = rows.begin; i < std::min(rows.end, fields - 1); ++i) {
        const Range terms = plan.pairs.terms({i, i + 1});
        const T *x_i = x.data + i * dim, *x_j = x_i + dim, *grad = grads[worker];
        T* sums = partials[task / groups] + terms.begin * pair_size;
        copy({grads[worker], fields}, samples(call.grad, call.dtype).at(batch.begin, terms.begin),
             batch.size(), terms.size());
        if (!plan.full) {
          for (int64_t t = 0; t < terms.size(); ++t)
            diagonal_gradient<T>(sums + t * wide, {grad + t, fields}, x_i, x_j + t * dim, x.stride,
                                 batch.size(), wide, add);
          continue;
        }
        copy({left, dim}, {x_i, x.stride}, batch.size(), dim);  // its rows in x may all fall in one cache set
        for (int64_t t = 0; t < terms.size(); t += slab_pairs) {
          const int64_t count = std::min(slab_pairs, terms.size() - t);
          scale_fields<T>(y, ld, {grad + t, fields}, {x_j + t * dim, x.stride}, batch.size(), count, dim);
          gemm(dim, count * dim, batch.size(), transposed<T>(left, dim), y, ld, sums + t * dim,
               terms.size() * dim, {.add = add});
        }
      }
    }
  });
  store_gradient(call, plan, partials.total(), runtime);
}

template decltype(weight_gradient<float>) weight_gradient<float>;
template decltype(weight_gradient<double>) weight_gradient<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
