// Adam, Adagrad and plain addition on the listed rows of a table. api/lazy_adam.h and api/rows.h have the
// formulas.
//
// Threads take the parts of groups.h, with the lanes along a row. The work is a scattered read and write of
// the row and of each of its states, so those are fetched well ahead.
#include <array>
#include <cmath>

#include "api/lazy_adam.h"
#include "api/rows.h"
#include "cpu/common/move.h"
#include "cpu/rows/groups.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

template <class V>
FASTCTR_INLINE V square_root(V v) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_sqrt_ps(0xffff, v);
#endif
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_sqrt_ps(v);
  if constexpr (std::is_same_v<V, Vec<float, 4>>) return _mm_sqrt_ps(v);
#endif
  for (int i = 0; i < kWidth<V>; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

// A rule has the tables of its `states`. From g, it moves a vector of each state and gives the change of
// weight.

struct Add {
  std::array<Output, 0> states;

  template <class V>
  FASTCTR_INLINE V operator()(V g, std::array<V, 0>&) const {
    return g;
  }
};

template <class T>
struct Adagrad {
  std::array<Output, 1> states;
  T lr;

  template <class V>
  FASTCTR_INLINE V operator()(V g, std::array<V, 1>& sums) const {
    sums[0] += g * g;
    return -lr * g / square_root(sums[0]);
  }
};

template <class T>
struct Adam {
  std::array<Output, 2> states;
  T step_size, root_scale, gain1, gain2, eps;

  template <class V>
  FASTCTR_INLINE V operator()(V g, std::array<V, 2>& moments) const {
    auto& [mean, square] = moments;
    mean += gain1 * (g - mean);
    square += gain2 * (g * g - square);
    return -step_size * mean / (square_root(square) * root_scale + eps);
  }
};

// N elements of one row and of its states.
template <class S, int N, class Rule>
struct Piece {
  using T = Real<S>;
  using V = Vec<T, N>;
  static constexpr size_t kStates = std::tuple_size_v<decltype(Rule::states)>;

  V weights;
  std::array<V, kStates> states;

  // As they are after the step, from element d on.
  FASTCTR_INLINE Piece(const AddRows& call, const Rule& rule, const Groups& groups, int64_t k, int64_t d) {
    const int64_t *place = groups.places + groups.starts[k], *end = groups.places + groups.starts[k + 1];
    V g = load<N>(call.grad.sample<S>(*place) + d);
    if (++place < end) {
      Cascade<V> sum;
      for (; place < end; ++place) sum.add(load<N>(call.grad.sample<S>(*place) + d));
      g += sum.total();
    }
    for (size_t i = 0; i < kStates; ++i)
      states[i] = load<N>(rule.states[i].template sample<T>(groups.rows[k]) + d);
    weights = load<N>(call.table.sample<S>(groups.rows[k]) + d) + rule(g, states);
  }

  FASTCTR_INLINE void write(const AddRows& call, const Rule& rule, int64_t row, int64_t d) const {
    store(call.table.sample<S>(row) + d, weights);
    for (size_t i = 0; i < kStates; ++i) store(rule.states[i].template sample<T>(row) + d, states[i]);
  }
};

template <class S, int N, class Rule>
void update_groups(const AddRows call, const Rule rule, const Groups groups) {
  using T = Real<S>;
  const int64_t width = call.width, ahead = ceil_div(tuning::rows::kLinesAhead, ceil_div(width, kLine<S>));
  for (int64_t k = -ahead; k < groups.count; ++k) {
    if (const int64_t coming = k + ahead; coming < groups.count) {
      prefetch(samples(call.table, call.dtype).at(groups.rows[coming]), 1, width);
      prefetch(samples(call.grad, call.dtype).at(groups.places[groups.starts[coming]]), 1, width);
      for (const Output& state : rule.states)
        prefetch(samples(state, kDType<T>).at(groups.rows[coming]), 1, width);
    }
    if (k < 0) continue;
    // The last piece may overlap the one before it, so it is read first and written last.
    const Piece<S, N, Rule> last(call, rule, groups, k, width - N);
    for (int64_t d = 0; d + N < width; d += N) {
      Piece<S, N, Rule>(call, rule, groups, k, d).write(call, rule, groups.rows[k], d);
    }
    last.write(call, rule, groups.rows[k], width - N);
  }
}

template <class S, class Rule>
void update(const char* op, const AddRows& call, const Rule& rule, Runtime& runtime) {
  check_rows(op, call.rows, call.count, call.table_rows);
  const Parts parts(call.rows, call.count, runtime);
  const Workers workers(runtime, parts.size(), 16 * call.count * (call.width + kLine<S>));
  const auto scratch = workers.scratch<int64_t>(Groups::scratch_for(parts.largest()));
  workers.deal([&](int64_t part, int64_t worker) {
    const Groups groups(call.rows, parts.places(part), parts.length(part), scratch[worker]);
    if (call.width < 4) return update_groups<S, 1>(call, rule, groups);
    with_width<std::max(4, kLanes<Real<S>>), 4>(call.width,
                                                [&]<int N>() { update_groups<S, N>(call, rule, groups); });
  });
}

template <class S>
void add(const AddRows& call, Runtime& runtime) {
  update<S>("add_rows_", call, Add{}, runtime);
}

template <class S>
void adagrad(const RowAdagrad& call, Runtime& runtime) {
  update<S>("row_adagrad_", call, Adagrad<Real<S>>{{call.sums}, static_cast<Real<S>>(call.lr)}, runtime);
}

template <class S>
void adam(const LazyAdam& call, Runtime& runtime) {
  using T = Real<S>;
  const auto [step_size, root_scale] = call.correction();
  const Adam<T> rule{{call.mean, call.square}, T(step_size),      T(root_scale),
                     T(1 - call.beta1),        T(1 - call.beta2), T(call.eps)};
  const AddRows listed{call.dtype, call.table_rows, call.width, call.count, call.table, call.rows, call.grad};
  update<S>("lazy_adam_", listed, rule, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(AddRows, add<S>)
FASTCTR_CPU_KERNEL(RowAdagrad, adagrad<S>)
FASTCTR_CPU_KERNEL(LazyAdam, adam<S>)
