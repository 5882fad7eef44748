// out[p] = x_i . (W_p x_j). With z = grad[p] x_i: grad_x_i += grad[p] W_p x_j, grad_x_j += W_p^T z, and
// grad_W_p = the sum over the batch of z x_j^T.
//
// Samples go in the lanes, a block at a time, so a full W_p is a small matrix product over the block and is
// read as it is stored. Threads take blocks; for grad_W they take parts of the batch and groups of rows i.
#include "api/pairwise_bilinear.h"

#include "cpu/common/columns.h"
#include "cpu/common/padded.h"
#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

constexpr int64_t kBlockSamples = 64;

template <class T>
struct Plan : Columns<T> {
  const PairwiseBilinear& call;
  const Pairs pairs;
  const bool full;
  const int64_t weight_size;  // of one pair
  const int64_t step;         // from one element of a diagonal to the next: 0 for a scalar

  Plan(const PairwiseBilinear& call, int64_t block_samples)
      : Columns<T>(call.dtype, call.batch, call.dim, true, block_samples),
        call(call),
        pairs{call.fields, call.fields, Pairs::strictly_upper},
        full(call.kernel == PairwiseBilinear::full),
        weight_size(full                                        ? call.dim * call.dim
                    : call.kernel == PairwiseBilinear::diagonal ? call.dim
                                                                : 1),
        step(call.kernel != PairwiseBilinear::scalar) {}

  int64_t work() const { return call.batch * pairs.count() * (weight_size + 2 * call.dim); }
  PerWorker<T> weight_spares(const Workers& workers) const {
    return workers.scratch<T>(spare_for<T>(call.dtype, weight_size));
  }
  const T* weight(int64_t p, T* spare) const {
    return as_real(Source{call.weight, weight_size, call.dtype}.at(p), weight_size, spare);
  }
};

// out = the sum over d of w[d * step] a[d] b[d], column by column.
template <class T>
void weighted_sums(T* out, const T* w, int64_t step, const T* a, const T* b, int64_t dim, int64_t columns,
                   int64_t ld) {
  for (int64_t n = 0; n < columns; n += kPanel<T>) {
    Vec<T> total[2] = {};
    for (int64_t first = 0; first < dim; first += kSumBlock) {
      Vec<T> sum[2] = {};
      for (int64_t d = first; d < std::min(dim, first + kSumBlock); ++d) {
        unroll<2>([&](int t) FASTCTR_LAMBDA {
          const int64_t at = d * ld + n + t * kLanes<T>;
          sum[t] += w[d * step] * load(a + at) * load(b + at);
        });
      }
      unroll<2>([&](int t) FASTCTR_LAMBDA { total[t] += sum[t]; });
    }
    unroll<2>([&](int t) FASTCTR_LAMBDA { store(out + n + t * kLanes<T>, total[t]); });
  }
}

// fn(d, at, g) for each vector of a [D,columns] matrix, with g the same columns of `grad`.
template <class T, class Fn>
FASTCTR_INLINE void for_gradient(const T* grad, int64_t dim, int64_t columns, int64_t ld, const Fn& fn) {
  for (int64_t n = 0; n < columns; n += kPanel<T>) {
    const Vec<T> g[2] = {load(grad + n), load(grad + n + kLanes<T>)};
    for (int64_t d = 0; d < dim; ++d)
      unroll<2>([&](int t) FASTCTR_LAMBDA { fn(d, d * ld + n + t * kLanes<T>, g[t]); });
  }
}

template <class T>
void forward_blocks(const PairwiseBilinearForward& call, const Plan<T>& plan, Runtime& runtime) {
  const int64_t fields = call.fields, dim = call.dim, ld = plan.ld;
  const int64_t spare_threads = Workers::worthwhile(runtime, plan.work()) / plan.blocks();
  const int64_t groups =
      std::clamp<int64_t>(std::min(spare_threads, kLargeScratch / plan.size(fields)), 1, fields);
  const Workers workers(runtime, plan.blocks() * groups, plan.work());
  const auto xs = workers.scratch<T>(plan.size(fields + 1)), outs = workers.scratch<T>(fields * ld);
  const auto spares = plan.weight_spares(workers);
  workers.deal([&](int64_t task, int64_t worker) {
    const Range batch = plan.batch(task / groups), rows = plan.pairs.share_rows(groups, task % groups);
    const int64_t columns = plan.padded_columns(batch);
    T *x = xs[worker], *mapped = x + plan.size(fields);
    const T one = 1;
    plan.load(x, call.x, {rows.begin, fields}, batch);
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const Range terms = plan.pairs.terms({i, i + 1});
      for (int64_t t = 0; t < terms.size(); ++t) {
        const T *w = plan.weight(terms.begin + t, spares[worker]), *x_j = x + plan.size(i + 1 + t);
        if (plan.full) gemm<T>(dim, columns, dim, {w, dim}, x_j, ld, mapped, ld);
        weighted_sums(outs[worker] + t * ld, plan.full ? &one : w, plan.full ? 0 : plan.step,
                      x + plan.size(i), plan.full ? mapped : x_j, dim, columns, ld);
      }
      plan.pool(call.out, outs[worker], terms, batch);
    }
  });
}

// Too few samples to fill a panel: the lanes lie along D, and threads share the rows i.
template <class T>
void forward_few(const PairwiseBilinearForward& call, const Plan<T>& plan, Runtime& runtime) {
  const int64_t count = call.batch, fields = call.fields, dim = call.dim, size = fields * dim;
  T* x = runtime.scratch<T>(count * size);
  copy({x, size}, samples(call.x, call.dtype), count, size);
  const int64_t groups = std::min(Workers::worthwhile(runtime, plan.work()), fields);
  const Workers workers(runtime, groups, plan.work());
  const auto mappeds = workers.scratch<T>(count * dim), outs = workers.scratch<T>(count * fields);
  const auto spares = plan.weight_spares(workers);
  workers.deal([&](int64_t group, int64_t worker) {
    const Range rows = plan.pairs.share_rows(groups, group);
    T *mapped = mappeds[worker], *out = outs[worker];
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const Range terms = plan.pairs.terms({i, i + 1});
      for (int64_t t = 0; t < terms.size(); ++t) {
        const T *w = plan.weight(terms.begin + t, spares[worker]), *x_i = x + i * dim,
                *x_j = x_i + (1 + t) * dim;
        if (plan.full) dots(count, dim, dim, x_j, size, w, dim, mapped, dim);
        for (int64_t b = 0; b < count; ++b, x_i += size, x_j += size) {
          const auto term = [=]<int N>(int64_t d) FASTCTR_LAMBDA {
            return load<N>(w + d) * load<N>(x_i + d) * load<N>(x_j + d);
          };
          out[b * fields + t] = plan.full   ? dot<T>(dim, x_i, mapped + b * dim)
                                : plan.step ? sum_terms<T>(dim, term)
                                            : *w * dot(dim, x_i, x_j);
        }
      }
      if (terms.size())
        copy(samples(call.out, call.dtype).at(0, terms.begin), {out, fields}, count, terms.size());
    }
  });
}

template <class T>
void forward(const PairwiseBilinearForward& call, Runtime& runtime) {
  const Plan<T> plan(call, deep_columns(call.fields * call.dim, kBlockSamples));
  call.batch < kLanes<T> ? forward_few(call, plan, runtime) : forward_blocks(call, plan, runtime);
}

template <class T>
void backward_x(const PairwiseBilinearBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, deep_columns(call.fields * call.dim, kBlockSamples));
  const int64_t fields = call.fields, dim = call.dim, ld = plan.ld, step = plan.step;
  const Workers workers(runtime, plan.blocks(), 2 * plan.work());
  const auto xs = workers.scratch<T>(plan.size(fields + 1)), dxs = workers.scratch<T>(plan.size(fields));
  const auto grads = workers.scratch<T>(fields * ld), spares = plan.weight_spares(workers);
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = plan.batch(block);
    const int64_t columns = plan.padded_columns(batch);
    T *x = xs[worker], *z = x + plan.size(fields), *dx = dxs[worker];
    plan.load(x, call.x, {0, fields}, batch);
    std::fill_n(dx, plan.size(fields), T{});
    for (int64_t i = 0; i + 1 < fields; ++i) {
      const Range terms = plan.pairs.terms({i, i + 1});
      plan.spread(grads[worker], call.grad, terms, batch);
      for (int64_t t = 0; t < terms.size(); ++t) {
        const T *w = plan.weight(terms.begin + t, spares[worker]), *grad = grads[worker] + t * ld;
        const T *x_i = x + plan.size(i), *x_j = x + plan.size(i + 1 + t);
        T *dx_i = dx + plan.size(i), *dx_j = dx + plan.size(i + 1 + t);
        if (!plan.full) {
          for_gradient(grad, dim, columns, ld, [=](int64_t d, int64_t at, Vec<T> g) FASTCTR_LAMBDA {
            g *= w[d * step];
            store(dx_i + at, load(dx_i + at) + g * load(x_j + at));
            store(dx_j + at, load(dx_j + at) + g * load(x_i + at));
          });
          continue;
        }
        gemm<T>(dim, columns, dim, {w, dim}, x_j, ld, z, ld);
        for_gradient(grad, dim, columns, ld, [=](int64_t, int64_t at, Vec<T> g) FASTCTR_LAMBDA {
          store(dx_i + at, load(dx_i + at) + g * load(z + at));
          store(z + at, g * load(x_i + at));
        });
        gemm(dim, columns, dim, transposed(w, dim), z, ld, dx_j, ld, true);
      }
    }
    plan.store(call.grad_x, dx, {0, fields}, batch);
  });
}

// grad_w, a diagonal, = or += the sum over the samples of grad[b] x_i[b] x_j[b].
template <class T>
void diagonal_gradient(T* grad_w, const T* grad, const T* x_i, const T* x_j, int64_t stride, int64_t samples,
                       int64_t wide, bool add) {
  cover_pairs<kLanes<T>>(wide, [&](int64_t d, int64_t second) FASTCTR_LAMBDA {
    Vec<T> sum[2] = {};
    for (int64_t b = 0, at = d; b < samples; ++b, at += stride) {
      unroll<2>([&](int t) FASTCTR_LAMBDA {
        sum[t] += grad[b] * load(x_i + at + t * second) * load(x_j + at + t * second);
      });
    }
    if (add) unroll<2>([&](int t) FASTCTR_LAMBDA { sum[t] += load(grad_w + d + t * second); });
    unroll<2>([&](int t) FASTCTR_LAMBDA { store(grad_w + d + t * second, sum[t]); });
  });
}

// Here x_j keeps its own layout, with the lanes along D. A scalar's gradient is the sum of a diagonal's.
template <class T>
void backward_weight(const PairwiseBilinearBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, deep_columns(call.fields * call.dim, kBlockSamples) * 2);  // it holds no dx

  const int64_t fields = call.fields, dim = call.dim, ld = plan.ld, wide = round_up(dim, kLanes<T>);
  const int64_t pair_rows = plan.full ? dim : 1, all_rows = plan.pairs.count() * pair_rows;
  const Partials<T> partials(runtime, all_rows * wide, plan.blocks(), Budget::grouped, /*least_blocks=*/4);
  const int64_t groups = std::min(partials.groups_for(Workers::worthwhile(runtime, plan.work())), fields);
  const Workers workers(runtime, partials.parts() * groups, plan.work());
  const Padded<T> xs(workers, call.dtype, plan.block_samples, fields, dim);
  const auto zs = workers.scratch<T>(plan.full ? 2 * dim * ld : 0), grads = workers.scratch<T>(fields * ld);

  workers.deal([&](int64_t task, int64_t worker) {
    const Range blocks = partials.blocks(task / groups), rows = plan.pairs.share_rows(groups, task % groups);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = plan.batch(block);
      const View<const T> x = xs.read(call.x, batch, worker);
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const Range terms = plan.pairs.terms({i, i + 1});
        plan.spread(grads[worker], call.grad, terms, batch);
        if (plan.full) plan.spread(zs[worker], call.x, {i * dim, (i + 1) * dim}, batch);
        for (int64_t t = 0; t < terms.size(); ++t) {
          const T *grad = grads[worker] + t * ld, *x_j = x.data + (i + 1 + t) * wide;
          T* grad_w = partials[task / groups] + (terms.begin + t) * pair_rows * wide;
          if (!plan.full) {
            diagonal_gradient(grad_w, grad, x.data + i * wide, x_j, x.stride, batch.size(), wide,
                              block > blocks.begin);
            continue;
          }
          T *x_i = zs[worker], *z = x_i + dim * ld;
          for_gradient(grad, dim, plan.padded_columns(batch), ld,
                       [=](int64_t, int64_t at, Vec<T> g)
                           FASTCTR_LAMBDA { store(z + at, g * load(x_i + at)); });
          gemm<T>(dim, wide, batch.size(), {z, ld}, x_j, x.stride, grad_w, wide, block > blocks.begin);
        }
      }
    }
  });

  T* total = partials.total();
  if (plan.step) return copy({call.grad_weight, dim, call.dtype}, {total, wide}, all_rows, dim);
  sum_rows({call.grad_weight, 1, call.dtype}, {total, 1}, dim, 1, all_rows, wide);
}

// Full matrices and few samples, where W and its gradient are most of the work. The lanes lie along D,
// threads share the pairs, and each matrix is passed over once.
template <class T>
void backward_few(const PairwiseBilinearBackward& call, Runtime& runtime) {
  constexpr int64_t kMostParts = 8;
  const Pairs pairs{call.fields, call.fields, Pairs::strictly_upper};
  const int64_t count = call.batch, dim = call.dim, wide = round_up(dim, kLanes<T>);
  const int64_t field = count * wide, all = pairs.count(), work = 3 * (count + 2) * all * dim * dim;
  T *x = runtime.scratch<T>(call.fields * field), *grads = runtime.scratch<T>(count * all);  // [F,B,wide]
  zero(x + dim, wide, call.fields * count, wide - dim);
  for (int64_t b = 0; b < count; ++b)
    copy({x + b * wide, field}, samples(call.x, call.dtype).at(b).rows_of(dim), call.fields, dim);
  copy({grads, all}, samples(call.grad, call.dtype), count, all);

  const Partials<T> dxs(runtime, call.grad_x ? call.fields * field : 0, std::min(all, kMostParts),
                        Budget::whole_parts);
  const Workers workers(runtime, dxs.parts(), work);
  const Padded<T> weights(workers, call.dtype, 1, dim, dim), grad_weights(workers, call.dtype, 1, dim, dim);
  const Output grad_weight{call.grad_weight, dim * dim};
  const auto spares = workers.scratch<T>(2 * field);
  workers.deal([&](int64_t part, int64_t worker) {
    T *z = spares[worker], *mapped = z + field, *dx = dxs[part];
    std::fill_n(mapped, field, T{});
    if (call.grad_x) std::fill_n(dx, call.fields * field, T{});
    const Range mine = share(all, dxs.parts(), part);
    for (int64_t p = mine.begin, i = 0; p < mine.end; ++p) {
      while (pairs.start(i + 1) <= p) ++i;
      const int64_t j = i + 1 + p - pairs.start(i);
      const T *x_i = x + i * field, *x_j = x + j * field;
      for (int64_t b = 0; b < count; ++b) {
        for_vectors<T>(1, wide, 0, [=, g = grads[b * all + p], row = b * wide](int64_t d) FASTCTR_LAMBDA {
          store(z + row + d, g * load(x_i + row + d));
        });
      }
      if (call.grad_x) {
        const T* w = weights.read({call.weight, dim * dim}, {p, p + 1}, worker).data;
        dots(count, dim, wide, x_j, wide, w, wide, mapped, wide);
        for (int64_t b = 0; b < count; ++b)
          add_to(dx + i * field + b * wide, mapped + b * wide, wide, grads[b * all + p]);
        gemm<T>(count, wide, dim, {z, wide}, w, wide, dx + j * field, wide, true);
      }
      if (!grad_weight) continue;
      gemm(dim, wide, count, transposed(z, wide), x_j, wide,
           grad_weights.open(grad_weight, {p, p + 1}, worker).data, wide);
      grad_weights.close(grad_weight, {p, p + 1}, worker);
    }
  });
  if (!call.grad_x) return;
  const T* dx = dxs.total();
  for (int64_t b = 0; b < count; ++b)
    copy(samples(call.grad_x, call.dtype).at(b).rows_of(dim), {dx + b * wide, field}, call.fields, dim);
}

template <class T>
void backward(const PairwiseBilinearBackward& call, Runtime& runtime) {
  const bool few = call.batch < kLanes<T> || (call.batch <= 128 && call.dim >= 32);
  if (few && call.kernel == PairwiseBilinear::full) return backward_few<T>(call, runtime);
  if (call.grad_x) backward_x<T>(call, runtime);
  if (call.grad_weight) backward_weight<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(PairwiseBilinearForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(PairwiseBilinearBackward, backward<Real<S>>)
