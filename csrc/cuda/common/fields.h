// One pass over the fields of x [B,F,D], for the ops that only stream it.
//
// A lane takes a run of up to 16 bytes along B x D. With up to 16 fields it has them all. With more, four
// lanes share the run, each with a slice of every fourth field, so that one load of a warp covers four whole
// fields of each of its samples, in a row, however small D is.
#pragma once

#include <initializer_list>

#include "cuda/common/launch.h"
#include "cuda/common/warp.h"

namespace fastctr::gpu {

// One lane's share. Lanes past the end of the batch get no fields, and stay for the shuffles.
template <class T, int Run, int Slices>
struct FieldWalk {
  static constexpr int kThreads = 128, kSlices = Slices, kRunsAWarp = kLanes / kSlices;
  static constexpr int kInFlight = Slices == 1 ? 16 : 10,
                       kRound = kInFlight * kSlices;  // fields read at once
  static constexpr int kMinBlocks = sizeof(T) * Run < 16 ? 5 : Slices == 1 ? 2 : 4;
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

  // Whether there is a round from `first` on. Without slices there is only one.
  FASTCTR_DEVICE bool has_round(int64_t first) const { return Slices == 1 ? first == 0 : first < fields; }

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

  // Those past the last field are zeros.
  FASTCTR_DEVICE void read(Values& values, const Input& x, int64_t first) const {
    auto from = cursor<const T>(x, first);
    const int count = at_most(kRound, fields - first) - slice;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const T* source = from.next();
      values[i] = {};
      if (i * kSlices < count) values[i].fetch(source);
    }
  }

  // The sum of all fields, in every lane of the run.
  FASTCTR_DEVICE Vec<RealOf<T>, Run> sum(const Input& x) const {
    Values values;
    Vec<RealOf<T>, Run> total{};
    for (int64_t first = 0; has_round(first); first += kRound) {
      Vec<RealOf<T>, Run> round{};
      read(values, x, first);
#pragma unroll
      for (const auto& field : values) {
#pragma unroll
        for (int e = 0; e < Run; ++e) round[e] += field[e];
      }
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
    store_global(target, narrow<T>(sums));
  }
};

// Launches Kernel<T, Run, Slices>{call} with the longest run that `call.dim` and all the tensors allow.
template <template <class, int, int> class Kernel, class Call>
void walk_fields(const Call& call, std::initializer_list<Input> tensors, Runtime& runtime) {
  with_type(call.dtype, [&]<class T>(Tag<T>) {
    const auto attempt = [&]<int Run>(Constant<Run>) {
      for (const Input& tensor : tensors) {
        if (!aligned(tensor.sample<T>(0), tensor.stride | call.dim, Run)) return false;
      }
      const auto start = [&]<int Slices>(Constant<Slices>) {
        launch(Kernel<T, Run, Slices>{call}, FieldWalk<T, Run, Slices>::blocks(call.batch, call.dim),
               runtime);
      };
      call.fields <= FieldWalk<T, Run, 1>::kRound ? start(Constant<1>{}) : start(Constant<4>{});
      return true;
    };
    if (!attempt(Constant<kWidest<T>>{}) && !attempt(Constant<2>{})) attempt(Constant<1>{});
  });
}

}  // namespace fastctr::gpu
