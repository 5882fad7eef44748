// Adam, Adagrad and plain addition on the listed rows of a table. api/lazy_adam.h and api/rows.h have the
// formulas.
//
// Threads take the parts of groups.h. The work is a scattered read and write of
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

template <class Rule>
inline constexpr size_t kStates = std::tuple_size_v<decltype(Rule::states)>;

// The sum of the gradients of group k, as `read` gives each from its row of `grad`.
template <class S, class Read>
FASTCTR_INLINE auto summed_gradient(const AddRows& call, const Groups& groups, int64_t k, const Read& read) {
  const Place* places = groups.places + groups.starts[k];
  const int64_t count = groups.starts[k + 1] - groups.starts[k];
  const auto term = [&](int64_t i) FASTCTR_LAMBDA { return read(call.grad.sample<S>(places[i])); };
  return count == 1 ? term(0) : sum_in_runs<decltype(term(0))>(count, term);
}

template <class S, class Rule>
FASTCTR_INLINE void prefetch_group(const AddRows& call, const Rule& rule, const Groups& groups, int64_t k,
                                   int64_t width) {
  if (k >= groups.count) return;
  prefetch_row(call.table.sample<S>(groups.rows[k]), width);
  unroll<kStates<Rule>>([&](int i) FASTCTR_LAMBDA {
    prefetch_row(rule.states[i].template sample<Real<S>>(groups.rows[k]), width);
  });
  prefetch_row(call.grad.sample<S>(groups.places[groups.starts[k]]), width);
}

// N elements of one row and of its states.
template <class S, int N, class Rule>
struct Piece {
  using T = Real<S>;

  Vec<T, N> weights;
  std::array<Vec<T, N>, kStates<Rule>> states;

  // As they are after the step, from element d on.
  FASTCTR_INLINE Piece(const AddRows& call, const Rule& rule, const Groups& groups, int64_t k, int64_t d) {
    const int64_t row = groups.rows[k];
    const auto g =
        summed_gradient<S>(call, groups, k, [=](const S* grad) FASTCTR_LAMBDA { return load<N>(grad + d); });
    unroll<kStates<Rule>>(
        [&](int i) FASTCTR_LAMBDA { states[i] = load<N>(rule.states[i].template sample<T>(row) + d); });
    weights = load<N>(call.table.sample<S>(row) + d) + rule(g, states);
  }

  FASTCTR_INLINE void write(const AddRows& call, const Rule& rule, int64_t row, int64_t d) const {
    store(call.table.sample<S>(row) + d, weights);
    unroll<kStates<Rule>>(
        [&](int i) FASTCTR_LAMBDA { store(rule.states[i].template sample<T>(row) + d, states[i]); });
  }
};

// The lanes are along a row, of N elements or more.
template <class S, int N, class Rule>
void update_along_rows(const AddRows call, const Rule rule, const Groups groups) {
  const int64_t width = call.width, ahead = ceil_div(tuning::rows::kLinesAhead, ceil_div(width, kLine<S>));
  for (int64_t k = 0; k < groups.count; ++k) {
    prefetch_group<S>(call, rule, groups, k + ahead, width);
    // The last piece may overlap the one before it, so it is read first and written last.
    const Piece<S, N, Rule> last(call, rule, groups, k, width - N);
    for (int64_t d = 0; d + N < width; d += N) {
      Piece<S, N, Rule>(call, rule, groups, k, d).write(call, rule, groups.rows[k], d);
    }
    last.write(call, rule, groups.rows[k], width - N);
  }
}

// For rows too short to fill a vector, such as a linear term's: element d of a row in each lane.
template <class S, class Rule>
void update_across_rows(const AddRows call, const Rule rule, const Groups groups, int64_t d) {
  using T = Real<S>;
  constexpr int N = kLanes<T>;
  const auto scalar = [=](const S* row) FASTCTR_LAMBDA -> T {
    if constexpr (std::is_floating_point_v<S>) return row[d];
    return load<1>(row + d)[0];
  };
  T gradients[N] = {}, weights[N] = {},
    states[kStates<Rule> + 1][N] = {};  // spare lanes are not written back
  for (int64_t first = 0; first < groups.count; first += N) {
    const int64_t lanes = std::min<int64_t>(N, groups.count - first), *rows = groups.rows + first;
    for (int64_t lane = 0; lane < lanes; ++lane) {
      prefetch_group<S>(call, rule, groups, first + lane + tuning::rows::kLinesAhead, 1);
      gradients[lane] = summed_gradient<S>(call, groups, first + lane, scalar);
      weights[lane] = scalar(call.table.sample<S>(rows[lane]));
      unroll<kStates<Rule>>(
          [&](int i) FASTCTR_LAMBDA { states[i][lane] = rule.states[i].template sample<T>(rows[lane])[d]; });
    }
    std::array<Vec<T>, kStates<Rule>> moved;
    S rounded[N];
    unroll<kStates<Rule>>([&](int i) FASTCTR_LAMBDA { moved[i] = load(states[i]); });
    store(rounded, load(weights) + rule(load(gradients), moved));
    unroll<kStates<Rule>>([&](int i) FASTCTR_LAMBDA { store(states[i], moved[i]); });
    for (int64_t lane = 0; lane < lanes; ++lane) {
      call.table.sample<S>(rows[lane])[d] = rounded[lane];
      unroll<kStates<Rule>>(
          [&](int i) FASTCTR_LAMBDA { rule.states[i].template sample<T>(rows[lane])[d] = states[i][lane]; });
    }
  }
}

template <class S, class Rule>
void update(const char* op, const AddRows& call, const Rule& rule, Runtime& runtime) {
  check_rows(op, call.rows, call.count, call.table_rows);
  const Parts parts(call.rows, call.count, runtime);
  const Workers workers(runtime, parts.size(), 16 * call.count * (call.width + kLine<S>));
  const Groups::Scratch scratch(workers, parts.longest());
  workers.deal([&](int64_t part, int64_t worker) {
    const Groups groups(call.rows, parts, part, scratch, worker);
    if (call.width < 4) {
      for (int64_t d = 0; d < call.width; ++d) update_across_rows<S>(call, rule, groups, d);
    } else {
      with_width<std::max(4, kLanes<Real<S>>), 4>(
          call.width, [&]<int N>() { update_along_rows<S, N>(call, rule, groups); });
    }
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
