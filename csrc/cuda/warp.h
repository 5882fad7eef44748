// Warps, and teams of them.
#pragma once

#include "cuda/numeric.h"

namespace fastctr::gpu {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

FASTCTR_DEVICE int lane_id() { return threadIdx.x % kLanes; }
FASTCTR_DEVICE int warp_id() { return threadIdx.x / kLanes; }

// The value that the lane at `lane_id() ^ mask` holds. Every lane must call this.
template <class Real>
FASTCTR_DEVICE Real exchange(Real value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

// The sum over each run of `Width` lanes, the same bits in all of them.
template <int Width = kLanes, class Real>
FASTCTR_DEVICE Real lane_sum(Real value) {
#pragma unroll
  for (int mask = 1; mask < Width; mask *= 2) value += exchange(value, mask);
  return value;
}

// The threads that share a tile: one warp, or a whole block of `Warps`.
template <int Warps>
struct Team {
  static constexpr int kThreads = Warps * kLanes;

  static FASTCTR_DEVICE int rank() { return threadIdx.x % kThreads; }
  static FASTCTR_DEVICE void sync() {
    if constexpr (Warps == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }
};

}  // namespace fastctr::gpu
