// The tiles of a CIN layer's columns, and how a warp moves its part of one between a tensor of [B,rows,D] and
// [row][column] in shared memory.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/cin/terms.h"
#include "cuda/common/fragment.h"

namespace fastctr::gpu {

// A tile is whole samples where they fill seven eighths of it, so that its block can pool them.
struct ColumnTiles {
  int64_t columns;
  int dim, samples;  // of a tile, or zero if it cuts them

  static ColumnTiles of(const CinLayer& call) {
    const int dim = static_cast<int>(call.dim), samples = kTileColumns / dim;
    return {call.batch * dim, dim, 8 * samples * dim >= 7 * kTileColumns ? samples : 0};
  }

  FASTCTR_HOST_DEVICE int span() const { return samples ? samples * dim : kTileColumns; }
  FASTCTR_HOST_DEVICE int64_t count() const { return ceil_div(columns, span()); }
  FASTCTR_DEVICE int columns_in(int64_t tile) const { return at_most(span(), columns - tile * span()); }
};

// `Run` elements that are adjacent in a tensor: along D, or with `Down` along the rows, where D is 1.
template <class T, int Run, bool Down>
struct Spot {
  static constexpr int kRun = Run;
  static constexpr bool kDown = Down;
  int64_t b;
  int row, column, offset;  // the first two in shared memory, and the last in sample b

  template <class View>
  FASTCTR_DEVICE auto* in(const View& view) const {
    return view.template sample<T>(b) + offset;
  }

  template <class Held>
  FASTCTR_DEVICE Vec<Held, Run> get(const Held* lines, int stride) const {
    const Held* first = lines + row * stride + column;
    Vec<Held, Run> values;
    if constexpr (Down) {
#pragma unroll
      for (int e = 0; e < Run; ++e) values[e] = first[e * stride];
    } else {
      values = load<Run>(first);
    }
    return values;
  }

  FASTCTR_DEVICE void put(T* lines, int stride, const Vec<T, Run>& values) const {
    T* first = lines + row * stride + column;
    if constexpr (Down) {
#pragma unroll
      for (int e = 0; e < Run; ++e) first[e * stride] = values[e];
    } else {
      store(first, values);
    }
  }
};

// Rows [top, top + count) of a tensor. In shared memory they start at line 0, and zeros follow up to
// `padded`.
struct RowRange {
  int top, count, padded;
};

// `Width` columns of a tile, for one warp. In shared memory, `lines` is the first of them.
template <class T, int Width>
class WarpColumns {
 public:
  FASTCTR_DEVICE WarpColumns(const ColumnTiles& tiles, int64_t tile, int left)
      : dim_(tiles.dim), count_(tiles.columns_in(tile) - left) {
    b_ = tiles.samples ? tile * tiles.samples : tile * kTileColumns / dim_;
    d_ = left + (tiles.samples ? 0 : static_cast<int>(tile * kTileColumns - b_ * dim_));
  }

  // Starts to copy, with zeros in the columns that the tile lacks. The caller commits and waits.
  FASTCTR_DEVICE void fetch(T* lines, int stride, Input source, RowRange rows) const {
    const auto visit = [&]<class Here>(Here spot) {
      if constexpr (!Here::kDown && Here::kRun * sizeof(T) >= 4) {
        __pipeline_memcpy_async(lines + spot.row * stride + spot.column, spot.in(source),
                                Here::kRun * sizeof(T));
      } else {
        spot.put(lines, stride, load<Here::kRun>(spot.in(source)));
      }
    };
    walk(rows, address_bits(source), visit, [&](auto spot) { spot.put(lines, stride, {}); });
  }

  // A column's sample in a tensor of [B,rows], or null if there is no such column or tensor.
  FASTCTR_DEVICE const T* sample_of(int column, Input tensor) const {
    return tensor && column < count_ ? tensor.sample<T>(b_ + static_cast<unsigned>(d_ + column) / dim_)
                                     : nullptr;
  }

  // Writes from lines of T or of float, or adds.
  template <class Held>
  FASTCTR_DEVICE void write(Output target, const Held* lines, int stride, RowRange rows,
                            bool add = false) const {
    if constexpr (std::is_same_v<Held, T>) {
      const auto copy = [&](auto spot) { store_global(spot.in(target), spot.get(lines, stride)); };
      if (!add) return walk({rows.top, rows.count, 0}, address_bits(target), copy, [](auto) {});
    }
    const auto round = [&]<class Here>(Here spot) {
      const Vec<Held, Here::kRun> values = spot.get(lines, stride);
      Fetched<T, Here::kRun> before;
      if (add) before.fetch(spot.in(target));
      Vec<float, Here::kRun> sums;
#pragma unroll
      for (int e = 0; e < Here::kRun; ++e) sums[e] = before[e] + widen(values[e]);
      store_global(spot.in(target), narrow<T>(sums));
    };
    walk({rows.top, rows.count, 0}, address_bits(target), round, [](auto) {});
  }

 private:
  // Its low bits are zero as far as the samples of a tensor are aligned.
  static FASTCTR_DEVICE unsigned address_bits(Input view) {
    return static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(view.data) / sizeof(T) | view.stride);
  }

  // Takes the longest runs that the tensors allow.
  template <class Visit, class Blank>
  FASTCTR_DEVICE void walk(RowRange rows, unsigned bits, Visit visit, Blank blank) const {
    constexpr int kWide = kWidest<T>;
    if ((bits | dim_) % kWide == 0) return walk<kWide, false>(rows, visit, blank);
    if ((bits | dim_) % 2 == 0) return walk<2, false>(rows, visit, blank);
    if (dim_ == 1 && (bits | rows.count) % kWide == 0) return walk<kWide, true>(rows, visit, blank);
    walk<1, false>(rows, visit, blank);
  }

  // A lane keeps to its columns, so it divides by D only once. `Down` has two lanes share a sector.
  template <int Run, bool Down, class Visit, class Blank>
  FASTCTR_DEVICE void walk(RowRange rows, Visit visit, Blank blank) const {
    constexpr int kAcross = Down ? 16 : Width / Run, kHigh = Down ? Run : 1, kWide = Down ? 1 : Run;
    constexpr int kStep = kLanes / kAcross * kHigh;
#pragma unroll 1
    for (int column = lane_id() % kAcross * kWide; column < Width; column += kAcross * kWide) {
      const unsigned along = d_ + column, samples = Down ? along : along / dim_;
      const int row = lane_id() / kAcross * kHigh, d = along - samples * dim_;
      Spot<T, Run, Down> spot{b_ + samples, row, column, (rows.top + row) * dim_ + d};
      if (column < count_) {
#pragma unroll 4
        for (; spot.row < rows.count; spot.row += kStep, spot.offset += kStep * dim_) visit(spot);
      }
#pragma unroll 1
      for (; spot.row < rows.padded; spot.row += kStep) blank(spot);
    }
  }

  int dim_, count_, d_;
  int64_t b_;  // with `d_`, which may pass D, the first column
};

// Where the columns are the rows of a product, a lane has four adjacent ones, from 4g on, out of 32: two in
// each of two fragments. Lines of this length then have no bank conflict.
template <class T>
inline constexpr int kColumnStride = kTileColumns + 2 * kWidest<T>;

// For each of a lane's four columns, the square whose depth is eight lines. `lines` is at the first of
// the 32.
template <class T>
FASTCTR_DEVICE void read_lane_columns(Square<T> (&squares)[4], const T* lines, int stride) {
  const T* own = lines + 2 * quad_lane() * stride + 4 * quad_id();
  const Vec<T, 4> first = load<4>(own), second = load<4>(own + stride);
#pragma unroll
  for (int c = 0; c < 4; ++c) squares[c] = Square<T>::of(first[c], second[c]);
}

}  // namespace fastctr::gpu
