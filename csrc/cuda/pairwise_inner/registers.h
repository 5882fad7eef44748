// pairwise_inner on the tensor cores, for up to 64 fields (48 in TF32) and an even D.
//
// A warp takes a sample of up to 16 * `Tiles` fields, and reads x straight into fragments. Only the triangle
// passes through shared memory, where its ragged rows become whole runs.
#pragma once

#include "api/pairwise_inner.h"
#include "cuda/common/fragment.h"
#include "cuda/common/span.h"

namespace fastctr::gpu {

template <class T, int Tiles>
struct SampleTriangle {
  using Math = Mma<T>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kFields = Tiles * kFragment;
  using Shared = StagedSpan<T, kFields*(kFields + 1) / 2>[kWarps];

  int fields, dim, gap;  // the pairs are those with j >= i + gap

  static FASTCTR_DEVICE int64_t sample() { return int64_t{blockIdx.x} * kWarps + warp_id(); }
  FASTCTR_DEVICE int pairs() const { return (fields - gap) * (fields - gap + 1) / 2; }

  // Where this lane's first entry of a square of the F x F matrix lies in the triangle. The second follows.
  FASTCTR_DEVICE int place(int down, int across) const {
    const int i = down * kSquare + quad_id();
    return (i * (2 * (fields - gap) - i - 1) >> 1) - gap + across * kSquare + 2 * quad_lane();
  }

  // Whether its entry `e` is a pair, in a square on or above the diagonal.
  FASTCTR_DEVICE bool is_pair(int down, int across, int e) const {
    const int j = 2 * quad_lane() + e;
    return (down < across || j >= quad_id() + gap) &&
           (across < 2 * Tiles - 2 || across * kSquare + j < fields);
  }
};

template <class T, int Tiles>
struct SampleGram : SampleTriangle<T, Tiles> {
  using Base = SampleTriangle<T, Tiles>;
  int64_t batch;
  Input x;
  Output out;

  FASTCTR_DEVICE void operator()() const {
    const int64_t b = this->sample();
    if (b >= batch) return;
    const PairedMatrix<const T> fields{x.sample<T>(b), this->fields, this->dim};
    Sums sums[Tiles][Tiles];
#pragma unroll(Tiles <= 2 ? 2 : 1)
    for (int d = 0; d < this->dim; d += kFragment) {
      Fragment<T> tiles[Tiles];
#pragma unroll
      for (int i = 0; i < Tiles; ++i) tiles[i] = fields.fragment(i * kFragment, d).rounded();
#pragma unroll
      for (int e = 0; e < Tiles * Tiles; ++e) {
        const int i = e / Tiles, j = e % Tiles;
        if (i <= j) multiply(sums[i][j], tiles[i], tiles[j]);
      }
    }

    auto& staging = shared<typename Base::Shared>()[warp_id()];
    T* triangle = staging.like(out.sample<T>(b));
#pragma unroll
    for (int down = 0; down < 2 * Tiles; ++down) {
#pragma unroll
      for (int across = down; across < 2 * Tiles; ++across) {
        const float* pair = sums[down / 2][across / 2].halves[across % 2] + down % 2 * 2;
        const auto values = narrow<T>(Vec<float, 2>{pair[0], pair[1]});
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          if (this->is_pair(down, across, e)) triangle[this->place(down, across) + e] = values[e];
        }
      }
    }
    staging.write(out.sample<T>(b), this->pairs());
  }
};

// grad_x = U x + U^T x, with U the gradient as an upper triangle. A pair (i, i) so counts twice, with no sum
// that could overflow float16.
template <class T, int Tiles>
struct SampleGramGradient : SampleTriangle<T, Tiles> {
  using Base = SampleTriangle<T, Tiles>;
  int64_t batch;
  Input x, grad;
  Output grad_x;

  FASTCTR_DEVICE void operator()() const {
    const int64_t b = this->sample();
    if (b >= batch) return;
    const PairedMatrix<const T> fields{x.sample<T>(b), this->fields, this->dim};
    const PairedMatrix<T> result{grad_x.sample<T>(b), this->fields, this->dim};
    Fragment<T> columns[Tiles];
    const auto fetch = [&](int d) {
#pragma unroll
      for (int j = 0; j < Tiles; ++j) columns[j] = fields.interleaved(j * kFragment, d);
    };
    fetch(0);

    const T* triangle = shared<typename Base::Shared>()[warp_id()].read(grad.sample<T>(b), this->pairs());
    Fragment<T> upper[Tiles][Tiles], lower[Tiles][Tiles];
#pragma unroll
    for (int down = 0; down < 2 * Tiles; ++down) {
#pragma unroll
      for (int across = down; across < 2 * Tiles; ++across) {
        Fetched<T> values[2];
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          if (this->is_pair(down, across, e)) values[e].fetch(triangle + this->place(down, across) + e);
        }
        const auto square = Square<T>::of(values[0].raw(), values[1].raw()).rounded();
        upper[down / 2][across / 2].at[down % 2][across % 2] = square;
        lower[across / 2][down / 2].at[across % 2][down % 2] = square.transposed();
      }
    }

#pragma unroll 1
    for (int d = 0; d < this->dim; d += kFragment) {
      if (d > 0) fetch(d);
#pragma unroll
      for (Fragment<T>& tile : columns) tile = tile.rounded();
#pragma unroll
      for (int i = 0; i < Tiles; ++i) {
        Sums sums;
#pragma unroll
        for (int j = 0; j < Tiles; ++j) {
          if (i <= j) multiply(sums, upper[i][j], columns[j]);
          if (i >= j) multiply(sums, lower[i][j], columns[j]);
        }
        result.write_interleaved(i * kFragment, d, sums);
      }
    }
  }
};

}  // namespace fastctr::gpu
