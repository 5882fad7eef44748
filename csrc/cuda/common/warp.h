// Warps, and teams of them.
#pragma once

#include "cuda/common/numeric.h"

namespace fastctr::gpu {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

FASTCTR_DEVICE int lane_id() { return threadIdx.x % kLanes; }
FASTCTR_DEVICE int warp_id() { return threadIdx.x / kLanes; }

// The tensor cores group the lanes in eight quads, each of which holds a row.
FASTCTR_DEVICE int quad_id() { return lane_id() / 4; }
FASTCTR_DEVICE int quad_lane() { return lane_id() % 4; }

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

// Sums each of `values` over `Width` lanes that are `Step` apart, and shares the sums out: the l-th of those
// lanes is left with the ones from l * N / Width on, at the front of `values`. It takes about N shuffles.
template <int Width, int Step = 1, int Left = 0, class Real, int N>
FASTCTR_DEVICE void share_sums(Real (&values)[N]) {
  if constexpr (Width > 1) {
    constexpr int kMask = Width / 2 * Step, kHalf = (Left ? Left : N) / 2;
    const bool upper = lane_id() & kMask;
    if constexpr (kHalf == 0) {
      values[0] += exchange(values[0], kMask);
    } else {
#pragma unroll
      for (int e = 0; e < kHalf; ++e) {
        const Real low = values[e], high = values[e + kHalf];
        values[e] = (upper ? high : low) + exchange(upper ? low : high, kMask);
      }
    }
    share_sums<Width / 2, Step, kHalf ? kHalf : 1>(values);
  }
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
