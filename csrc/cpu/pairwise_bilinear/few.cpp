// pairwise_bilinear for few samples, with the lanes along D; plan.h has the formulas.
#include "cpu/common/partials.h"
#include "cpu/common/staged.h"
#include "cpu/pairwise_bilinear/plan.h"

namespace fastctr::cpu::FASTCTR_ISA {

// Threads share the rows i.
template <class T>
void forward_few(const PairwiseBilinearForward& call, Runtime& runtime) {
  const BilinearPlan plan(call);
  const int64_t count = call.batch, fields = call.fields, dim = call.dim, size = fields * dim;
  T* x = runtime.scratch<T>(count * size);
  copy({x, size}, samples(call.x, call.dtype), count, size);
  const int64_t groups = std::min(Workers::worthwhile(runtime, plan.work()), fields);
  const Workers workers(runtime, groups, plan.work());
  const auto mappeds = workers.scratch<T>(count * dim), outs = workers.scratch<T>(count * fields);
  const auto spares = plan.weight_spares<T>(workers, 1);
  workers.deal([&](int64_t group, int64_t worker) {
    const Range rows = plan.pairs.share_rows(groups, group);
    T *mapped = mappeds[worker], *out = outs[worker];
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const Range terms = plan.pairs.terms({i, i + 1});
      for (int64_t t = 0; t < terms.size(); ++t) {
        const T *w = plan.weights(terms.begin + t, 1, spares[worker]), *x_i = x + i * dim,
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

// For full matrices, where W and its gradient are most of the work. Threads share the pairs, and each matrix
// is passed over once.
template <class T>
void backward_few(const PairwiseBilinearBackward& call, Runtime& runtime) {
  const Pairs pairs{call.fields, call.fields, Pairs::strictly_upper};
  const int64_t count = call.batch, dim = call.dim, wide = round_up(dim, kLanes<T>);
  const int64_t field = count * wide, all = pairs.count(), work = 3 * (count + 2) * all * dim * dim;
  T *x = runtime.scratch<T>(call.fields * field), *grads = runtime.scratch<T>(count * all);  // [F,B,wide]
  zero(x + dim, wide, call.fields * count, wide - dim);
  for (int64_t b = 0; b < count; ++b)
    copy({x + b * wide, field}, samples(call.x, call.dtype).at(b).rows_of(dim), call.fields, dim);
  copy({grads, all}, samples(call.grad, call.dtype), count, all);

  const Partials<T> dxs(runtime, call.grad_x ? call.fields * field : 0,
                        std::min(all, tuning::bilinear::kFewParts), Budget::whole_parts);
  const Workers workers(runtime, dxs.parts(), work);
  const Blocks matrices{call.dtype, all, 1, dim, dim};
  const StagedInput<T> weights(workers, {call.weight, dim * dim}, matrices);
  const StagedOutput<T> grad_weights(workers, {call.grad_weight, dim * dim}, matrices);
  const auto zs = workers.scratch<T>(field), mappeds = workers.scratch<T>(field);
  workers.deal([&](int64_t part, int64_t worker) {
    T *z = zs[worker], *mapped = mappeds[worker], *dx = dxs[part];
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
        const T* w = weights.read({p, p + 1}, worker).data;
        dots(count, dim, dim, x_j, wide, w, dim, mapped, wide);
        for (int64_t b = 0; b < count; ++b)
          add_to(dx + i * field + b * wide, mapped + b * wide, wide, grads[b * all + p]);
        gemm<T>(count, wide, dim, {z, wide}, w, dim, dx + j * field, wide, {.add = true});
      }
      if (!call.grad_weight) continue;
      gemm(dim, dim, count, transposed(z, wide), x_j, wide, grad_weights.open({p, p + 1}, worker).data, dim);
      grad_weights.close({p, p + 1}, worker);
    }
  });
  if (!call.grad_x) return;
  const T* dx = dxs.total();
  for (int64_t b = 0; b < count; ++b)
    copy(samples(call.grad_x, call.dtype).at(b).rows_of(dim), {dx + b * wide, field}, call.fields, dim);
}

template decltype(forward_few<float>) forward_few<float>;
template decltype(forward_few<double>) forward_few<double>;
template decltype(backward_few<float>) backward_few<float>;
template decltype(backward_few<double>) backward_few<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
