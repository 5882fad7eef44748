// The route `few` of pairwise_product, with the formulas of by_pairs.cpp.
//
// With few samples and a large D, the matrices and their gradients are most of the work. Threads share the
// pairs, and each matrix is passed over once, as it is stored. The lanes lie along D.
#include "cpu/pairwise_product/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

template <class T>
struct Plan {
  const PairwiseProduct& call;
  Pairs pairs;
  int64_t count, dim, wide, field;  // B, D, D in whole vectors, and the size of a field of the whole batch
  Blocks matrices;
  T* x;  // [F,B,wide]

  Plan(const PairwiseProduct& call, Runtime& runtime)
      : call(call),
        pairs(pairs_of(call)),
        count(call.batch),
        dim(call.dim),
        wide(round_up(dim, kLanes<T>)),
        field(count * wide),
        matrices{call.dtype, pairs.count(), 1, dim, dim},
        x(runtime.scratch<T>(call.fields * field)) {
    zero(x + dim, wide, call.fields * count, wide - dim);
    const Source source = samples(call.x, call.dtype);
    copy_stack({x, field}, source.rows_of(dim), call.fields, dim, {count, wide, source.ld});
  }

  // Reading a matrix from memory counts as two more samples.
  int64_t work() const { return (count + 2) * pairs.count() * dim * dim; }

  // fn(p, i, j) for some of the pairs.
  template <class Fn>
  void for_pairs(Range some, const Fn& fn) const {
    for (int64_t p = some.begin, i = 0; p < some.end; ++p) {
      while (pairs.start(i + 1) <= p) ++i;
      fn(p, i, i + 1 + p - pairs.start(i));
    }
  }

  void project(T* y, int64_t i, const T* w) const {
    gemm<T>(count, wide, dim, {x + i * field, wide}, w, dim, y, wide);
  }
};

}  // namespace

template <class T>
void forward_few(const PairwiseProductForward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const Workers workers(runtime, plan.pairs.count(), plan.work());
  const StagedInput<T> weights(workers, {call.weight, plan.matrices.length()}, plan.matrices);
  const auto ys = workers.scratch<T>(plan.field);
  workers.split([&](Range mine, int64_t worker) {
    plan.for_pairs(mine, [&](int64_t p, int64_t i, int64_t j) {
      T* y = ys[worker];
      const T* x_j = plan.x + j * plan.field;
      plan.project(y, i, weights.read({p, p + 1}, worker).data);
      for_vectors<T>(1, plan.field, 0, [=](int64_t at) { store(y + at, load(y + at) * load(x_j + at)); });
      copy(samples(call.out, call.dtype).at(0, p * plan.dim), {y, plan.wide}, plan.count, plan.dim);
    });
  });
}

template <class T>
void backward_few(const PairwiseProductBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const int64_t count = plan.count, dim = plan.dim, wide = plan.wide, field = plan.field;
  const Partials<T> dxs(runtime, call.grad_x ? call.fields * field : 0,
                        std::min(plan.pairs.count(), tuning::product::kFewParts), Budget::whole_parts);
  const Workers workers(runtime, dxs.parts(), 3 * plan.work());
  const StagedInput<T> weights(workers, {call.weight, dim * dim}, plan.matrices);
  const StagedOutput<T> grad_weights(workers, {call.grad_weight, dim * dim}, plan.matrices);
  const auto ts = workers.scratch<T>(field), ys = workers.scratch<T>(field);
  workers.deal([&](int64_t part, int64_t worker) {
    T *t = ts[worker], *y = ys[worker], *dx = dxs[part];
    if (call.grad_x) std::fill_n(dx, call.fields * field, T{});
    std::fill_n(t, field, T{});
    plan.for_pairs(share(plan.pairs.count(), dxs.parts(), part), [&](int64_t p, int64_t i, int64_t j) {
      const T *x_j = plan.x + j * field, *w = call.grad_x ? weights.read({p, p + 1}, worker).data : nullptr;
      copy({t, wide}, samples(call.grad, call.dtype).at(0, p * dim), count, dim);
      if (call.grad_x) {
        plan.project(y, i, w);
        for_vectors<T>(1, field, 0, [=, dx_j = dx + j * field](int64_t at) {
          store(dx_j + at, load(dx_j + at) + load(t + at) * load(y + at));
        });
      }
      for_vectors<T>(1, field, 0, [=](int64_t at) { store(t + at, load(t + at) * load(x_j + at)); });
      if (call.grad_x) {
        dots(count, dim, dim, t, wide, w, dim, y, wide);
        add_to(dx + i * field, y, field);
      }
      if (!call.grad_weight) return;
      gemm<T>(dim, dim, count, transposed<T>(plan.x + i * field, wide), t, wide,
              grad_weights.open({p, p + 1}, worker).data, dim);
      grad_weights.close({p, p + 1}, worker);
    });
  });
  if (!call.grad_x) return;
  const Target grad_x = samples(call.grad_x, call.dtype);
  copy_stack(grad_x.rows_of(dim), {dxs.total(), field}, call.fields, dim, {count, grad_x.ld, wide});
}

template decltype(forward_few<float>) forward_few<float>;
template decltype(forward_few<double>) forward_few<double>;
template decltype(backward_few<float>) backward_few<float>;
template decltype(backward_few<double>) backward_few<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
