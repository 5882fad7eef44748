// A CIN layer's weight as fragments, in the order in which a block multiplies by them, and their way to it.
//
// The maps go in tiles of `Maps`. For one tile, a patch is two halves of 16 terms, each with a fragment for
// every 16 maps.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/cin/terms.h"
#include "cuda/common/fragment.h"
#include "cuda/common/launch.h"

namespace fastctr::gpu {

// Calls `body` with the maps of a tile: of those that waste the fewest, the most. TF32 has registers for 64.
template <class T, class Body>
auto with_map_tile(int64_t out_maps, Body body) {
  if constexpr (sizeof(T) == 2) {
    if (round_up(out_maps, 128) == round_up(out_maps, 64) || out_maps > 256) return body(Constant<128>{});
  }
  return out_maps > 32 ? body(Constant<64>{}) : body(Constant<32>{});
}

// A warp makes one fragment. The rows of the forward's are maps, and a half is two f. The rows of the
// backward's are terms, and a half is four k, so that the sums of lane 4g + t are all of one f.
template <class T>
struct PackWeight {
  using Math = Mma<T>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes;

  TermWeight weight;
  StoredFragment<T>* packed;
  int tiles, down;  // of maps, and the fragments in a half
  bool backward;    // [band][tile][patch], where the forward has [tile][band][patch]

  FASTCTR_HOST_DEVICE int count() const { return tiles * weight.terms.patches() * 2 * down; }

  FASTCTR_DEVICE void operator()() const {
    const Terms& terms = weight.terms;
    const unsigned index = blockIdx.x * kWarps + warp_id(), within = index % (2 * down);
    const int half = within / down, number = index / (2 * down) % terms.patches();
    const int tile = index / (2 * down) / terms.patches(), top = (tile * down + within % down) * kFragment;
    const Patch patch = terms.patch(number);
    const auto fragment = gather<T>([&](int row, int depth) {
      const int h = top + (backward ? depth : row);
      const int k = backward ? 4 * half + row / kSquare * 2 + row % 2 : depth % kSquare;
      const int f = backward ? row % kSquare / 2 : 2 * half + depth / kSquare;
      return weight.at<T>(h, patch.k + k, patch.f + f);
    });
    const int band = patch.k / Patch::kHigh, before = terms.before_band(band);
    const int place = backward ? before * (tiles - 1) + tile * (terms.before_band(band + 1) - before) + number
                               : tile * terms.patches() + number;
    packed[place * 2 * down + within].write(fragment);
  }
};

// Hands a block its patches one after another, from two stages that fill in turn.
template <class T, int Maps>
class WeightStream {
  static constexpr int kStageBytes = 8 << 10, kThreads = 128;

 public:
  struct Halves {
    StoredFragment<T> at[2][Maps / kFragment];
  };
  static constexpr int kStagePatches = kStageBytes / sizeof(Halves);
  using Stages = Halves[2][kStagePatches];

  // Host. A stage is always copied whole, so there is room for one past the end.
  static const Halves* pack(const CinLayer& call, bool backward, Runtime& runtime) {
    const Terms terms = Terms::of(call);
    const int tiles = static_cast<int>(ceil_div(call.out_maps, Maps));
    Halves* packed = runtime.scratch<Halves>(tiles * terms.patches() + kStagePatches);
    const PackWeight<T> kernel{{call.weight, int(call.out_maps), terms},
                               reinterpret_cast<StoredFragment<T>*>(packed),
                               tiles,
                               Maps / kFragment,
                               backward};
    launch(kernel, kernel.count() / kernel.kWarps, runtime);
    return packed;
  }

  FASTCTR_DEVICE WeightStream(Stages& stages, const Halves* source, int count)
      : stages_(stages), source_(source), count_(count) {
    fetch(0);
  }

  // The whole block must call this.
  FASTCTR_DEVICE const Halves& next() {
    const unsigned index = taken_++;
    if (index % kStagePatches == 0) {
      __pipeline_wait_prior(0);
      __syncthreads();
      if (index + kStagePatches < count_) fetch(index + kStagePatches);
    }
    return stages_[index / kStagePatches % 2][index % kStagePatches];
  }

 private:
  FASTCTR_DEVICE void fetch(unsigned first) {
    uint4* to = reinterpret_cast<uint4*>(stages_[first / kStagePatches % 2]) + threadIdx.x;
    const uint4* from = reinterpret_cast<const uint4*>(source_ + first) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kStageBytes / 16; i += kThreads) __pipeline_memcpy_async(to + i, from + i, 16);
    __pipeline_commit();
  }

  Stages& stages_;
  const Halves* source_;
  unsigned count_, taken_ = 0;
};

}  // namespace fastctr::gpu
