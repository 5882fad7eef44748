// The gradient of a CIN layer's weight on the tensor cores: dW = G P^T, summed over the columns.
//
// A block takes a tile of the maps, a few patches and one share of the columns, half a tile of them a step. P
// exists only in registers. ldmatrix repeats the rows of the factors so that row r of a square of products
// has k = r / 2 and f = r % 2, and two fragments of factors give the whole patch.
#pragma once

#include "cuda/cin/columns.h"
#include "cuda/common/launch.h"
#include "cuda/common/tile.h"

namespace fastctr::gpu {

template <class T, int Maps>
struct CinWeightGradient {
  using Math = Mma<T>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes,
                       kMinBlocks = Maps == 32 && sizeof(T) == 2 ? 3 : 2;
  static constexpr int kWarpMaps = Maps < 64 ? Maps : 64, kDown = kWarpMaps / kFragment;
  static constexpr int kAcross = kWarps * kWarpMaps / Maps, kWarpPatches = Maps == 32 ? 3 : 2;
  static constexpr int kPatches = kAcross * kWarpPatches;
  static constexpr int kColumns = kTileColumns / 2, kStride = kColumns + kSquare,
                       kWarpColumns = kColumns / kWarps;

  Input x, hidden;
  Terms terms;
  ColumnTiles tiles;
  int map_tiles, shares;
  const T* packed_grad;  // as factor_gradient.h leaves it
  float* parts;          // [share][map_tiles * Maps][patch][32]
  int64_t first_tile;    // past the first chunk, the sums are added to the parts
  int steps;

  FASTCTR_HOST_DEVICE int term_tiles() const { return (terms.patches() + kPatches - 1) / kPatches; }
  FASTCTR_HOST_DEVICE int64_t part_stride() const { return int64_t{terms.patches()} * Patch::kTerms; }

  // A stage is the lines of G, of x, and of as many bands of `hidden` as a block's patches can span.
  FASTCTR_HOST_DEVICE int stage_lines() const {
    const int bands = at_most(terms.bands(), ceil_div(kPatches - 1, terms.across()) + 1);
    return Maps + terms.x_rows() + (terms.symmetric ? 0 : bands * Patch::kHigh);
  }
  int64_t shared_bytes() const { return int64_t{2} * stage_lines() * kStride * sizeof(T); }

  FASTCTR_DEVICE void operator()() const {
    const int first_patch = blockIdx.x % term_tiles() * kPatches,
              top = blockIdx.x / term_tiles() % map_tiles * Maps;
    const int share = blockIdx.x / term_tiles() / map_tiles;
    const int first_step = steps * int64_t{share} / shares, end_step = steps * int64_t{share + 1} / shares;
    const int first_k = terms.patch(first_patch).k;
    const int end_k = terms.patch(min(first_patch + kPatches, terms.patches()) - 1).k + Patch::kHigh;
    const int stage_size = stage_lines() * kStride, x_line = Maps;
    const int hidden_line =
        x_line + (terms.symmetric ? 0 : terms.x_rows() - first_k);  // where k = 0 would be

    // The warps take the patches in turn, so that they share a short last tile evenly.
    const int warp_top = warp_id() / kAcross * kWarpMaps, own_patch = first_patch + warp_id() % kAcross;
    int k_lines[kWarpPatches], f_lines[kWarpPatches];
#pragma unroll
    for (int p = 0; p < kWarpPatches; ++p) {
      const Patch patch = terms.patch(min(own_patch + p * kAcross, terms.patches() - 1));
      k_lines[p] = hidden_line + patch.k;
      f_lines[p] = x_line + patch.f;
    }

    Sums sums[kWarpPatches][kDown][2];  // the last index is the half of the k
    const auto start = [&](int step, int stage) {
      const int tile = (first_step + step) / 2, left = (first_step + step) % 2 * kColumns;
      T* lines = &shared<T>() + stage * stage_size;
      fetch_gradient(lines, packed_grad + (int64_t{tile} * map_tiles * Maps + top) * kTileColumns + left);
      const WarpColumns<T, kWarpColumns> columns(tiles, first_tile + tile, left + warp_id() * kWarpColumns);
      lines += warp_id() * kWarpColumns;
#pragma unroll 1
      for (int factor = 0; factor < (hidden ? 2 : 1); ++factor) {
        const int count = factor ? min(end_k, terms.in_maps) - first_k : terms.fields;
        columns.fetch(lines + (x_line + factor * terms.x_rows()) * kStride, kStride, factor ? hidden : x,
                      {factor * first_k, count, count});
      }
    };
    const auto use = [&](int, int stage) {
      const T* lines = &shared<T>() + stage * stage_size;
#pragma unroll(Math::kTf32 || Maps == 32 ? 1 : 4)
      for (int left = 0; left < kColumns; left += kFragment) {
        Fragment<T> products[kWarpPatches][2];
#pragma unroll
        for (int p = 0; p < kWarpPatches; ++p) {
          form(products[p], lines + k_lines[p] * kStride + left, lines + f_lines[p] * kStride + left);
        }
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          const Fragment<T> gradient =
              read_rows(lines + (warp_top + i * kFragment) * kStride + left, kStride);
#pragma unroll
          for (int e = 0; e < 2 * kWarpPatches; ++e)
            multiply(sums[e / 2][i][e % 2], gradient, products[e / 2][e % 2]);
        }
      }
    };
    pipeline<Team<kWarps>, 2>(end_step - first_step, start, [](int) {}, use);

    float* corner = parts + (int64_t{share} * map_tiles * Maps + top + warp_top + quad_id()) * part_stride();
#pragma unroll
    for (int p = 0; p < kWarpPatches; ++p) {
      const int patch = own_patch + p * kAcross;
      if (patch < terms.patches())
        write(corner + patch * Patch::kTerms + quad_lane() * Patch::kWide, sums[p]);
    }
  }

 private:
  static FASTCTR_DEVICE void fetch_gradient(T* lines, const T* source) {
    constexpr int kRuns = kColumns / kWidest<T>;
    const int first = threadIdx.x / kRuns, column = threadIdx.x % kRuns * kWidest<T>;
#pragma unroll
    for (int l = 0; l < Maps; l += kThreads / kRuns) {
      __pipeline_memcpy_async(lines + (first + l) * kStride + column,
                              source + (first + l) * kTileColumns + column, 16);
    }
  }

  // Rows past the last k or f hold anything, which reaches only terms that nobody reads.
  static FASTCTR_DEVICE void form(Fragment<T> (&products)[2], const T* k_lines, const T* f_lines) {
    const auto by_k = read_rows<T>([=](int r) { return k_lines + r / 2 * kStride; });
    const auto by_f = read_rows<T>([=](int r) { return f_lines + (r / kSquare * 2 + r % 2) * kStride; });
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int k_half = e / 4, f_half = e / 2 % 2, depth = e % 2;
      products[k_half].at[f_half][depth] = by_k.at[k_half][depth] * by_f.at[f_half][depth];
    }
  }

  // A lane has the four f of the k that are t and t + 4.
  FASTCTR_DEVICE void write(float* own, const Sums (&sums)[kDown][2]) const {
#pragma unroll
    for (int e = 0; e < 4 * kDown; ++e) {
      const int eighth = e / 2, k_half = e % 2;
      float* target = own + eighth * kSquare * part_stride() + k_half * Patch::kTerms / 2;
      Vec<float, 4> run{};
      if (first_tile > 0) run = load<4>(target);
#pragma unroll
      for (int f = 0; f < 4; ++f) run[f] += sums[eighth / 2][k_half].halves[f / 2][eighth % 2 * 2 + f % 2];
      store_global(target, run);
    }
  }
};

}  // namespace fastctr::gpu
