// Samples of [F,D] in shared memory, each field filled up with zeros to whole fragments. D is even, and the
// tensors are aligned to pairs.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/common/fragment.h"

namespace fastctr::gpu {

// Calls `body` with the elements that move at once: 16 bytes where rows that start at `data` allow, else two.
template <class T, class Body>
FASTCTR_DEVICE void with_run(const T* data, int64_t stride, Body body) {
  aligned(data, stride, kWidest<T>) ? body(Constant<kWidest<T>>{}) : body(Constant<2>{});
}

// Starts to copy a run to shared memory, or else clears it.
template <int Run, class T>
FASTCTR_DEVICE void fetch_or_clear(T* target, const T* source, bool present) {
  if (present) {
    __pipeline_memcpy_async(target, source, Run * sizeof(T));
  } else {
    store<Run>(target, {});
  }
}

// A warp's copies of one sample, whose fields are `pitch` apart in shared memory.
template <class T>
struct SampleLines {
  int fields, dim, pitch;

  FASTCTR_HOST_DEVICE int tiles() const { return (dim + kFragment - 1) / kFragment; }

  // A null source gives zeros. The caller commits and waits.
  FASTCTR_DEVICE void fetch(T* lines, const T* source) const {
    each_run(source, [&]<int Run>(Constant<Run>, int f, int d) {
      fetch_or_clear<Run>(lines + f * pitch + d, source + (f * dim + d), source && d < dim);
    });
  }

  FASTCTR_DEVICE void write(T* target, const T* lines) const {
    each_run(target, [&]<int Run>(Constant<Run>, int f, int d) {
      if (d < dim) store_global(target + (f * dim + d), load<Run>(lines + f * pitch + d));
    });
  }

 private:
  template <class Visit>
  FASTCTR_DEVICE void each_run(const T* global, Visit visit) const {
    with_run(global, dim, [&]<int Run>(Constant<Run> run) {
      constexpr int kRuns = kFragment / Run;
#pragma unroll 1
      for (int d = lane_id() % kRuns * Run; d < tiles() * kFragment; d += kFragment) {
#pragma unroll 2
        for (int f = lane_id() / kRuns; f < fields; f += kLanes / kRuns) visit(run, f, d);
      }
    });
  }
};

}  // namespace fastctr::gpu
