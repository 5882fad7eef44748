// A warp's copy of a run of elements of any alignment, between global and shared memory, 16 bytes a lane.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/common/warp.h"

namespace fastctr::gpu {

// Shared memory for up to `Capacity` elements, which lie as far past 16 bytes as they do in global memory.
template <class T, int Capacity>
class StagedSpan {
 public:
  FASTCTR_DEVICE T* like(const T* global) { return data_ + phase(global); }

  // Gives the copy, which the whole warp may read.
  FASTCTR_DEVICE const T* read(const T* global, int count) {
    T* staged = like(global);
    split(
        global, count, [&](int i) { __pipeline_memcpy_async(staged + i, global + i, 16); },
        [&](int i) { staged[i] = global[i]; });
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncwarp();
    return staged;
  }

  // Writes what the warp has put at `like(global)`.
  FASTCTR_DEVICE void write(T* global, int count) {
    const T* staged = like(global);
    __syncwarp();
    split(
        global, count, [&](int i) { store_global(global + i, load<kRun>(staged + i)); },
        [&](int i) { global[i] = staged[i]; });
  }

 private:
  static constexpr int kRun = kWidest<T>;

  static FASTCTR_DEVICE int phase(const T* global) {
    return reinterpret_cast<std::uintptr_t>(global) / sizeof(T) % kRun;
  }

  // Shares out the aligned runs, and the single elements before and after them.
  template <class MoveRun, class MoveOne>
  static FASTCTR_DEVICE void split(const T* global, int count, MoveRun move_run, MoveOne move_one) {
    const int first = min(count, -phase(global) & (kRun - 1)), end = first + ((count - first) & -kRun);
#pragma unroll
    for (int pass = 0; pass < Capacity; pass += kLanes * kRun) {
      const int i = first + pass + lane_id() * kRun;
      if (i < end) move_run(i);
    }
    const int i = lane_id() < first ? lane_id() : lane_id() - first + end;
    if (i < count) move_one(i);
  }

  alignas(16) T data_[round_up(Capacity, kRun) + kRun];
};

}  // namespace fastctr::gpu
