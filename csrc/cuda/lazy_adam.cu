// Adam on the listed rows of a table; api/lazy_adam.h has the formula.
//
// The rows come sorted, and segments.h sums the gradients of each. Whichever thread completes a sum updates
// those columns of the row. Nothing is read back to the host, so a CUDA graph can hold the step.
#undef NDEBUG  // the check of the rows is for users too
#include "api/lazy_adam.h"

#include <cassert>

#include "cuda/common/segments.h"

namespace fastctr {
namespace gpu {

// Runs first. A failed assertion ends all work on the device, so a bad row changes no weight.
struct StartAdam {
  static constexpr int kThreads = 1;
  LazyAdam call;
  LazyAdam::Correction* correction;

  FASTCTR_DEVICE void operator()() const {
    assert(call.rows[0] >= 0 && call.rows[call.count - 1] < call.table_rows &&
           "lazy_adam_: rows must be in [0, rows of the table)");
    *correction = call.correction();
  }
};

template <class T>
struct UpdateRow {
  using Real = RealOf<T>;
  Output table, mean, square;
  Real gain1, gain2, eps;
  const LazyAdam::Correction* correction;

  template <int Run>
  FASTCTR_DEVICE void operator()(int64_t row, int64_t column, const Vec<Real, Run>& grad) const {
    const Real step_size = correction->step_size, root_scale = correction->root_scale;
    T* own_weights = table.sample<T>(row) + column;
    Real *own_means = mean.sample<Real>(row) + column, *own_squares = square.sample<Real>(row) + column;
    const Vec<T, Run> before = load<Run>(own_weights);
    Vec<Real, Run> means = load<Run>(own_means), squares = load<Run>(own_squares), weights;
#pragma unroll
    for (int e = 0; e < Run; ++e) {
      means[e] += gain1 * (grad[e] - means[e]);
      squares[e] += gain2 * (grad[e] * grad[e] - squares[e]);
      weights[e] = widen(before[e]) - step_size * means[e] / (sqrt(squares[e]) * root_scale + eps);
    }
    store_global(own_means, means);
    store_global(own_squares, squares);
    store_global(own_weights, narrow<T>(weights));
  }
};

// A thread has one column. Those of a row are adjacent lanes, so every access is to whole rows.
template <class T>
struct SumRowGradients {
  using Real = RealOf<T>;
  static constexpr int kThreads = Segments<Real>::kThreads;

  Segments<Real> segments;
  const int64_t* order;
  Input grad;
  UpdateRow<T> update;

  FASTCTR_DEVICE void operator()() const {
    const auto place = segments.template place<1>();
    const auto fetch = [&](Vec<Real, 1>(&terms)[kSegmentBatch], const int64_t (&n)[kSegmentBatch]) {
#pragma unroll
      for (int k = 0; k < kSegmentBatch; ++k) terms[k][0] = widen(grad.sample<T>(order[n[k]])[place.column]);
    };
    segments.template sum_runs<1>(place, fetch,
                                  [&](int64_t row, auto sum) { update(row, place.column, sum); });
  }
};

}  // namespace gpu

template <>
void run(const LazyAdam& call, Runtime& runtime) {
  using namespace gpu;
  auto* correction = runtime.scratch<LazyAdam::Correction>(1);
  launch(StartAdam{call, correction}, 1, runtime);
  with_type(call.dtype, [&]<class T>(Tag<T>) {
    using Real = RealOf<T>;
    const UpdateRow<T> update{call.table,           call.mean,      call.square, Real(1 - call.beta1),
                              Real(1 - call.beta2), Real(call.eps), correction};
    const auto segments = Segments<Real>::first(call.rows, call.count, call.width, /*run=*/1, runtime);
    launch(SumRowGradients<T>{segments, call.order, call.grad, update}, segments.blocks(1), runtime);
    sum_ends(segments, update, runtime);
  });
}

}  // namespace fastctr
