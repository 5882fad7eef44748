// Sums the terms of field_aware_inner's table gradient, sorted by row, with no atomics.
//
// The list is cut into segments of equal length however the rows fall, and a thread sums a run of columns
// along one segment. A segment's first and last rows may go on in its neighbours, so their sums form a
// shorter sorted list, which is summed in the same way.
#pragma once

#include "cuda/field_aware_inner/lookup.h"

namespace fastctr::gpu {

// A sorted list of rows of the gradient, in segments, and where the sums of its runs of equal rows go.
template <class Real>
struct Segments {
  static constexpr int kThreads = 128;

  DType dtype;
  Table gradient;
  int64_t width;  // F D
  const int64_t* rows;
  int64_t size, length;  // of the list, and of a segment
  // The next list, of each segment's first and last runs. Null if there is only one segment.
  int64_t* next_rows = nullptr;
  Real* next_terms = nullptr;

  FASTCTR_HOST_DEVICE int64_t count() const { return ceil_div(size, length); }
  int64_t blocks(int run) const { return ceil_div(count() * (width / run), kThreads); }

  void allocate_next(Runtime& runtime) {
    next_rows = count() > 1 ? runtime.scratch<int64_t>(2 * count()) : nullptr;
    next_terms = count() > 1 ? runtime.scratch<Real>(2 * count() * width) : nullptr;
  }

  // A thread's share. `fetch(terms, n, j, d)` gives the terms of the entries n[k] from element d of column j
  // on, and `write(column j, offset, sum)` finishes a row.
  template <int Run, class Fetch, class Write>
  FASTCTR_DEVICE void sum_runs(Fetch fetch, Write write) const {
    constexpr int kBlock = 128;
    const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Run;
    const int64_t segment = item / width, column = item - segment * width, first = segment * length;
    if (first >= size) return;
    const int j = static_cast<int>(column / gradient.dim), d = static_cast<int>(column - j * gradient.dim);
    const int entries = at_most(static_cast<int>(length), size - first);
    Vec<Real, Run> recent{}, earlier{};
    int64_t row = rows[first];
    bool opening = true;

    const auto take = [&] {
      Vec<Real, Run> sum;
#pragma unroll
      for (int e = 0; e < Run; ++e) sum[e] = earlier[e] + recent[e];
      recent = earlier = {};
      return sum;
    };
    const auto pass_on = [&](int side) {
      store_global(next_terms + (2 * segment + side) * width + column, take());
      if (column == 0) next_rows[2 * segment + side] = row;
    };
    const auto close = [&] {
      opening&& next_rows ? pass_on(0) : write(j, row * gradient.row_stride + d, take());
      opening = false;
    };

#pragma unroll 1
    for (int done = 0; done < entries; done += kInFlight) {
      int64_t n[kInFlight], targets[kInFlight];
      Vec<Real, Run> terms[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) targets[k] = rows[n[k] = first + min(done + k, entries - 1)];
      fetch(terms, n, j, d);
      if (done % kBlock == 0) earlier = take();
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (done + k >= entries) continue;
        if (targets[k] != row) close();
        row = targets[k];
#pragma unroll
        for (int e = 0; e < Run; ++e) recent[e] += terms[k][e];
      }
    }
    if (opening || !next_rows) close();
    if (next_rows) pass_on(1);  // zeros, if the first run was also the last
  }
};

// The later lists, whose terms the pass before left in memory.
template <class Real>
struct SumEnds {
  static constexpr int kThreads = Segments<Real>::kThreads, kLength = 32;

  Segments<Real> segments;
  const Real* ends;

  FASTCTR_DEVICE void operator()() const {
    segments.template sum_runs<1>(
        [&](Vec<Real, 1>(&terms)[kInFlight], const int64_t (&n)[kInFlight], int j, int d) {
#pragma unroll
          for (int k = 0; k < kInFlight; ++k)
            terms[k][0] = ends[n[k] * segments.width + j * segments.gradient.dim + d];
        },
        [&](int j, int64_t offset, const Vec<Real, 1>& sum) {
          with_storage<Real>(segments.dtype, [&]<class T>(Tag<T>) {
            segments.gradient.template column<T>(j)[offset] = narrow<T>(sum[0]);
          });
        });
  }
};

}  // namespace fastctr::gpu
