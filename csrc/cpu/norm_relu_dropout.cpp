// Batch norm, ReLU and dropout together; api/norm_relu_dropout.h has the formula.
//
// The lanes are along a row. Columns are independent, so threads split them, and each makes its two or three
// passes over columns that stay in its L2. A pass takes a few rows at a time across all those columns, which
// reads memory in order and keeps a column's constants in registers. Sums over the batch are kept in float64.
#include "api/norm_relu_dropout.h"

#include <cmath>

#include "cpu/common/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

template <class Words>
FASTCTR_INLINE Words mix(Words h) {
  h = (h ^ h >> 16) * 0x21f0aaadu;
  h = (h ^ h >> 15) * 0x735a2d97u;
  return h ^ h >> 15;
}

// One pass over `columns`: fn<N>(rows, n) for a run of rows and the N columns from n on.
template <class T, class Fn>
FASTCTR_INLINE void pass(int64_t batch, Range columns, const Fn& fn) {
  for (int64_t run = 0; run < ceil_div(batch, kSumRun); ++run) {
    const Range rows = block_of(batch, kSumRun, run);
    int64_t n = columns.begin;
    for (; n + kLanes<T> <= columns.end; n += kLanes<T>) fn.template operator()<kLanes<T>>(rows, n);
    if constexpr (kLanes<T> > 4) {
      for (; n + 4 <= columns.end; n += 4) fn.template operator()<4>(rows, n);
    }
    for (; n < columns.end; ++n) fn.template operator()<1>(rows, n);
  }
}

template <class V>
FASTCTR_INLINE void add_wide(double* totals, V run) {
  constexpr int N = kWidth<V>;
  store(totals, load<N>(totals) + __builtin_convertvector(run, Vec<double, N>));
}

// y = (x - mean) * scale + bias for each column. With no normalisation these are 0, 1 and 0.
template <class T>
struct Affine {
  T *mean, *scale, *bias;

  Affine(int64_t width, Runtime& runtime)
      : mean(runtime.scratch<T>(width)), scale(runtime.scratch<T>(width)), bias(runtime.scratch<T>(width)) {}

  // The forward and the backward both form them here, so that they agree on the sign of every y.
  void set(const NormReluDropout& call, const T* statistics, Range columns) const {
    const auto *weights = static_cast<const T*>(call.weight), *biases = static_cast<const T*>(call.bias);
    for (int64_t n = columns.begin; n < columns.end; ++n) {
      mean[n] = weights ? statistics[n] : 0;
      scale[n] = weights ? weights[n] / std::sqrt(statistics[call.width + n] + call.eps) : 1;
      bias[n] = weights ? biases[n] : 0;
    }
  }
};

// The N columns from n on.
template <class T, int N>
struct Columns {
  using V = Vec<T, N>;
  using Words = Vec<uint32_t, N>;

  V mean, scale, bias;
  Words numbers;
  uint32_t seed, threshold;
  T gain;

  FASTCTR_INLINE Columns(const NormReluDropout& call, const Affine<T>& affine, int64_t n)
      : mean(load<N>(affine.mean + n)),
        scale(load<N>(affine.scale + n)),
        bias(load<N>(affine.bias + n)),
        seed(call.seed),
        threshold(static_cast<uint32_t>(call.rate * 0x1p32)),
        gain(1 / (1 - call.rate)) {
    numbers = Words{} + static_cast<uint32_t>(n);
    unroll<N>([&](int lane) FASTCTR_LAMBDA { numbers[lane] += lane; });
  }

  FASTCTR_INLINE V normalised(V x) const { return (x - mean) * scale + bias; }

  // Dropout's factor in row b.
  FASTCTR_INLINE V factor(int64_t b) const {
    if (threshold == 0) return splat<N>(gain);
    const auto kept = mix(numbers + mix(seed + static_cast<uint32_t>(b))) >= threshold;
    return __builtin_convertvector(kept, decltype(mean > mean)) ? splat<N>(gain) : V{};
  }
};

// fn(columns) on each thread. They are cut between cache lines.
template <class T, class Fn>
void split_columns(const NormReluDropout& call, Runtime& runtime, const Fn& fn) {
  Workers(runtime, ceil_div(call.width, kLine<T>), 4 * call.batch * call.width)
      .split([&](Range lines, int64_t) {
        fn(Range{lines.begin * kLine<T>, std::min(lines.end * kLine<T>, call.width)});
      });
}

// The mean, and then the mean square about it: E[x^2] - mean^2 would cancel.
template <class T>
void find_statistics(const NormReluDropoutForward call, Range columns, double* totals) {
  T *means = static_cast<T*>(call.statistics), *variances = means + call.width;
  const auto average = [&](T* results, const auto& term) {
    std::fill(totals + columns.begin, totals + columns.end, 0);
    pass<T>(call.batch, columns, [&]<int N>(Range rows, int64_t n) FASTCTR_LAMBDA {
      Vec<T, N> sum = {};
      for (int64_t b = rows.begin; b < rows.end; ++b) sum += term(load<N>(call.x.sample<T>(b) + n), n);
      add_wide(totals + n, sum);
    });
    for (int64_t n = columns.begin; n < columns.end; ++n) results[n] = totals[n] / call.batch;
  };
  average(means, [](auto x, int64_t) FASTCTR_LAMBDA { return x; });
  average(variances, [=]<class V>(V x, int64_t n) FASTCTR_LAMBDA {
    const V deviation = x - load<kWidth<V>>(means + n);
    return deviation * deviation;
  });
}

template <class T>
void forward(const NormReluDropoutForward call, Runtime& runtime) {
  const Affine<T> affine(call.width, runtime);
  double* totals = runtime.scratch<double>(call.width);
  split_columns<T>(call, runtime, [=](Range columns) {
    if (call.weight) find_statistics<T>(call, columns, totals);
    affine.set(call, static_cast<const T*>(call.statistics), columns);
    pass<T>(call.batch, columns, [&]<int N>(Range rows, int64_t n) FASTCTR_LAMBDA {
      const Columns<T, N> own(call, affine, n);
      for (int64_t b = rows.begin; b < rows.end; ++b) {
        store(call.out.sample<T>(b) + n,
              relu(own.normalised(load<N>(call.x.sample<T>(b) + n))) * own.factor(b));
      }
    });
  });
}

// With g the gradient of y, and c = x - mean:
//
//   grad_bias = sum g;  grad_weight = sum g c / sqrt(variance + eps)
//   grad_x    = scale (g - mean of g - c (mean of g c) / (variance + eps))
//
// The first pass leaves g in grad_x, which with no normalisation is all.
template <class T>
void backward(const NormReluDropoutBackward call, Runtime& runtime) {
  const Affine<T> affine(call.width, runtime);
  double *sums = runtime.scratch<double>(call.width), *products = runtime.scratch<double>(call.width);
  T *offsets = runtime.scratch<T>(call.width), *slopes = runtime.scratch<T>(call.width);
  const T* statistics = static_cast<const T*>(call.statistics);
  split_columns<T>(call, runtime, [=](Range columns) {
    affine.set(call, statistics, columns);
    for (double* totals : {sums, products}) std::fill(totals + columns.begin, totals + columns.end, 0);
    pass<T>(call.batch, columns, [&]<int N>(Range rows, int64_t n) FASTCTR_LAMBDA {
      using V = Vec<T, N>;
      const Columns<T, N> own(call, affine, n);
      V sum = {}, product = {};
      for (int64_t b = rows.begin; b < rows.end; ++b) {
        const V x = load<N>(call.x.sample<T>(b) + n);
        const V g = own.normalised(x) <= 0 ? V{} : load<N>(call.grad.sample<T>(b) + n) * own.factor(b);
        store(call.grad_x.sample<T>(b) + n, g);
        sum += g;
        product += g * (x - own.mean);
      }
      add_wide(sums + n, sum);
      add_wide(products + n, product);
    });
    if (!call.weight) return;

    for (int64_t n = columns.begin; n < columns.end; ++n) {
      const double spread = statistics[call.width + n] + call.eps;
      static_cast<T*>(call.grad_bias)[n] = sums[n];
      static_cast<T*>(call.grad_weight)[n] = products[n] / std::sqrt(spread);
      offsets[n] = sums[n] / call.batch;
      slopes[n] = products[n] / call.batch / spread;
    }
    pass<T>(call.batch, columns, [&]<int N>(Range rows, int64_t n) FASTCTR_LAMBDA {
      const auto mean = load<N>(affine.mean + n), scale = load<N>(affine.scale + n);
      const auto offset = load<N>(offsets + n), slope = load<N>(slopes + n);
      for (int64_t b = rows.begin; b < rows.end; ++b) {
        T* g = call.grad_x.sample<T>(b) + n;
        store(g, scale * (load<N>(g) - offset - (load<N>(call.x.sample<T>(b) + n) - mean) * slope));
      }
    });
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(NormReluDropoutForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(NormReluDropoutBackward, backward<Real<S>>)
