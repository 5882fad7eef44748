// One pass over the fields of x [B,F,D], for the ops that only stream it.
//
// A warp takes eight runs of up to 16 bytes along B x D, and four lanes share each run, taking every fourth
// field. One load of a warp so covers four whole fields of each of its samples, in a row, however small D is.
#pragma once

#include <initializer_list>

#include "cuda/launch.h"
#include "cuda/warp.h"

namespace fastctr::gpu {

// One lane's share. Lanes past the end of the batch get no fields, and stay for the shuffles.
template <class T, int Run>
struct FieldWalk {
  static constexpr int kThreads = 128, kSlices = 4, kRunsAWarp = kLanes / kSlices;
  static constexpr int kInFlight = 10, kRound = kInFlight * kSlices;  // 40 fields are read at once
  static constexpr int kMinBlocks = sizeof(T) * Run == 16 ? 4 : 5;
  using Values = Fetched<T, Run>[kInFlight];

  int64_t b, column, fields, dim;
  int slice;

  static int64_t blocks(int64_t batch, int64_t dim) {
    return ceil_div(batch * (dim / Run), kThreads / kSlices);
  }

  FASTCTR_DEVICE FieldWalk(int64_t batch, int64_t all_fields, int64_t dim)
      : dim(dim), slice(lane_id() / kRunsAWarp) {
    const int64_t run =
        int64_t{blockIdx.x} * (kThreads / kSlices) + warp_id() * kRunsAWarp + lane_id() % kRunsAWarp;
    b = run / (dim / Run);
    column = run * Run - b * dim;
    fields = b < batch ? all_fields : 0;
  }

  // Whether this lane writes the result of its run.
  FASTCTR_DEVICE bool leads() const { return slice == 0 && fields > 0; }

  // Calls `visit(i)` for each of this lane's fields in the round that starts at `first`.
  template <class Visit>
  FASTCTR_DEVICE void each(int64_t first, Visit visit) const {
    const int count = at_most(kRound, fields - first) - slice;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i * kSlices < count) visit(i);
    }
  }

  // The first of those fields in a tensor of [B,F,D], and the way to the next.
  template <class Element, class View>
  FASTCTR_DEVICE Cursor<Element> cursor(const View& view, int64_t first) const {
    return {view.template sample<T>(b) + (first + slice) * dim + column, kSlices * dim};
  }

  FASTCTR_DEVICE void read(Values& values, const Input& x, int64_t first) const {
    const auto from = cursor<const T>(x, first);
    each(first, [&](int i) { values[i].fetch(from.at + i * from.step); });
  }

  // The sum of all fields, in every lane of the run.
  FASTCTR_DEVICE Vec<RealOf<T>, Run> sum(const Input& x) const {
    Values values;
    Vec<RealOf<T>, Run> total{};
    for (int64_t first = 0; first < fields; first += kRound) {
      Vec<RealOf<T>, Run> round{};
      read(values, x, first);
      each(first, [&](int i) {
#pragma unroll
        for (int e = 0; e < Run; ++e) round[e] += values[i][e];
      });
#pragma unroll
      for (int e = 0; e < Run; ++e) total[e] += round[e];
    }
#pragma unroll
    for (int e = 0; e < Run; ++e) {
#pragma unroll
      for (int mask = kRunsAWarp; mask < kLanes; mask *= 2) total[e] += exchange(total[e], mask);
    }
    return total;
  }

  static FASTCTR_DEVICE void write(T* target, const Vec<RealOf<T>, Run>& sums) {
    Vec<T, Run> values;
#pragma unroll
    for (int e = 0; e < Run; ++e) values[e] = narrow<T>(sums[e]);
    store_global(target, values);
  }
};

// Launches Kernel<T, Run>{call} with the longest run that `call.dim` and all the tensors allow.
template <template <class, int> class Kernel, class Call>
void walk_fields(const Call& call, std::initializer_list<Input> tensors, Runtime& runtime) {
  with_type(call.dtype, [&]<class T>(Tag<T>) {
    const auto attempt = [&]<int Run>(std::integral_constant<int, Run>) {
      for (const Input& tensor : tensors) {
        if (!aligned(tensor.sample<T>(0), tensor.stride | call.dim, Run)) return false;
      }
      launch(Kernel<T, Run>{call}, FieldWalk<T, Run>::blocks(call.batch, call.dim), runtime);
      return true;
    };
    if (attempt(std::integral_constant<int, kWidest<T>>{}) || attempt(std::integral_constant<int, 2>{}))
      return;
    attempt(std::integral_constant<int, 1>{});
  });
}

}  // namespace fastctr::gpu
