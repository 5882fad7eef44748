// Sums terms that are sorted by their row of a table, with no atomics.
//
// The list is cut into segments of equal length however the rows fall, and a thread sums a run of columns
// along one segment. A segment's first and last rows may go on in its neighbours, so their sums form a
// shorter sorted list, which is summed in the same way.
#pragma once

#include "cuda/common/launch.h"

namespace fastctr::gpu {

inline constexpr int kSegmentBatch = 4;  // the entries whose loads a thread issues together

// A sorted list of rows, in segments.
template <class Real>
struct Segments {
  static constexpr int kThreads = 128;

  const int64_t* rows;
  int64_t size, length;  // of the list, and of a segment
  int64_t width;         // of a row
  // The next list, of each segment's first and last runs. Null if there is only one segment.
  int64_t* next_rows = nullptr;
  Real* next_terms = nullptr;

  // Segments for a few waves of threads. That also bounds the scratch, at two runs of columns a thread.
  static Segments first(const int64_t* rows, int64_t size, int64_t width, int run, Runtime& runtime) {
    constexpr int64_t kThreadsAMultiprocessor = 4096, kShortest = 16;
    const int64_t count = ceil_div(multiprocessors() * kThreadsAMultiprocessor, width / run);
    Segments segments{rows, size, std::max(kShortest, round_up(ceil_div(size, count), kSegmentBatch)), width};
    segments.allocate_next(runtime);
    return segments;
  }

  FASTCTR_HOST_DEVICE int64_t count() const { return ceil_div(size, length); }
  int64_t blocks(int run) const { return ceil_div(count() * (width / run), kThreads); }

  void allocate_next(Runtime& runtime) {
    next_rows = count() > 1 ? runtime.scratch<int64_t>(2 * count()) : nullptr;
    next_terms = count() > 1 ? runtime.scratch<Real>(2 * count() * width) : nullptr;
  }

  struct Place {
    int64_t segment, column;
  };

  // What this thread sums.
  template <int Run>
  FASTCTR_DEVICE Place place() const {
    const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Run, segment = item / width;
    return {segment, item - segment * width};
  }

  // `fetch(terms, n)` gives this thread's columns of the entries n[k], and `finish(row, sum)` takes a
  // complete sum.
  template <int Run, class Fetch, class Finish>
  FASTCTR_DEVICE void sum_runs(Place place, Fetch fetch, Finish finish) const {
    constexpr int kBlock = 128;
    const int64_t segment = place.segment, column = place.column, first = segment * length;
    if (first >= size) return;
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
      if (opening && next_rows) {
        pass_on(0);
      } else {
        finish(row, take());
      }
      opening = false;
    };

#pragma unroll 1
    for (int done = 0; done < entries; done += kSegmentBatch) {
      int64_t n[kSegmentBatch], targets[kSegmentBatch];
      Vec<Real, Run> terms[kSegmentBatch];
#pragma unroll
      for (int k = 0; k < kSegmentBatch; ++k) targets[k] = rows[n[k] = first + min(done + k, entries - 1)];
      fetch(terms, n);
      if (done % kBlock == 0) earlier = take();
#pragma unroll
      for (int k = 0; k < kSegmentBatch; ++k) {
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
template <class Real, class Finish>
struct SumEnds {
  static constexpr int kThreads = Segments<Real>::kThreads, kLength = 32;

  Segments<Real> segments;
  const Real* ends;
  Finish finish;

  FASTCTR_DEVICE void operator()() const {
    const auto place = segments.template place<1>();
    const auto fetch = [&](Vec<Real, 1>(&terms)[kSegmentBatch], const int64_t (&n)[kSegmentBatch]) {
#pragma unroll
      for (int k = 0; k < kSegmentBatch; ++k) terms[k][0] = ends[n[k] * segments.width + place.column];
    };
    segments.template sum_runs<1>(place, fetch,
                                  [&](int64_t row, auto sum) { finish(row, place.column, sum); });
  }
};

// Sums what the pass over `segments` left, for `finish(row, column, sum)`.
template <class Real, class Finish>
void sum_ends(Segments<Real> segments, Finish finish, Runtime& runtime) {
  using Kernel = SumEnds<Real, Finish>;
  while (segments.next_rows) {
    const Real* ends = segments.next_terms;
    segments = {segments.next_rows, 2 * segments.count(), Kernel::kLength, segments.width};
    segments.allocate_next(runtime);
    launch(Kernel{segments, ends, finish}, segments.blocks(1), runtime);
  }
}

}  // namespace fastctr::gpu
