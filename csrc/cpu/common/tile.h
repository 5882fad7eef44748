// The inner loop of a matrix product, for `gemm` and for kernels that use up the sums while they are still in
// registers.
#pragma once

#include "cpu/common/simd.h"

namespace fastctr::cpu::FASTCTR_ISA {

// The left factor of a product. It is read an element at a time, so any strides will do.
template <class T>
struct Strided {
  const T* data;
  int64_t row_stride, column_stride = 1;

  Strided at(int64_t row, int64_t column = 0) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

template <class T>
Strided<T> transposed(const T* data, int64_t ld) {
  return {data, 1, ld};
}

// Hides where a pointer or an offset came from. The compiler would otherwise keep a pointer for each row on
// the stack, or work each address out again inside the loop.
template <class T>
FASTCTR_INLINE void keep_in_register(T& value) {
  asm("" : "+r"(value));
}

// Some rows of one column of a Strided matrix, in few registers: a pointer for each group of rows, and
// offsets that the groups share.
template <int Rows, class T>
class Column {
 public:
  FASTCTR_INLINE explicit Column(Strided<T> a) {
    unroll<kGroups>([&](int g) FASTCTR_LAMBDA { groups_[g] = a.data + g * kGroup * a.row_stride; });
    unroll<kGroup - 1>(
        [&](int i) FASTCTR_LAMBDA { keep_in_register(bytes_[i + 1] = (i + 1) * a.row_stride * sizeof(T)); });
  }

  FASTCTR_INLINE const T* operator[](int i) const {
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(groups_[i / kGroup]) +
                                      bytes_[i % kGroup]);
  }

  FASTCTR_INLINE void advance(int64_t elements) {
    unroll<kGroups>([&](int g) FASTCTR_LAMBDA { keep_in_register(groups_[g] += elements); });
  }

 private:
  static constexpr int kGroup = std::min(Rows, 6), kGroups = ceil_div(Rows, kGroup);

  const T* groups_[kGroups];
  int64_t bytes_[kGroup] = {};
};

// fn(i, row) down the rows of a tile, with one pointer.
template <int Rows, class T, class Fn>
FASTCTR_INLINE void for_rows(T* row, int64_t ld, const Fn& fn) {
  unroll<Rows>([&](int i) FASTCTR_LAMBDA {
    keep_in_register(row);
    fn(i, row);
    row += ld;
  });
}

template <int Rows, int Vectors, class T>
struct Tile {
  Vec<T> sum[Rows][Vectors] = {};

  // fn(i, j, sum[i][j])
  template <class Fn>
  FASTCTR_INLINE void each(const Fn& fn) {
    unroll<Rows * Vectors>(
        [&](int t) FASTCTR_LAMBDA { fn(t / Vectors, t % Vectors, sum[t / Vectors][t % Vectors]); });
  }

  // sum += a[Rows,k] b[k,Vectors], for k > 0.
  FASTCTR_INLINE void multiply(int64_t k, Strided<T> a, const T* b, int64_t ldb) {
    Column<Rows, T> column(a);
    const auto step = [&]() FASTCTR_LAMBDA {
      Vec<T> right[Vectors];
      unroll<Vectors>([&](int j) FASTCTR_LAMBDA { right[j] = load(b + j * kLanes<T>); });
      unroll<Rows>([&](int i) FASTCTR_LAMBDA {
        const T left = *column[i];
        unroll<Vectors>([&](int j) FASTCTR_LAMBDA { sum[i][j] += left * right[j]; });
      });
      column.advance(a.column_stride);
      b += ldb;
    };
    if constexpr (Rows * Vectors <= kMostUnrolledSums) {
#pragma GCC unroll 2
      for (; k > 0; --k) step();
    } else {
      do {
        step();
      } while (--k > 0);
    }
  }
};

// Rows cut into tiles of two neighbouring heights. A last tile of one or two rows would have too few sums to
// hide the latency of a multiply-add.
struct RowTiles {
  int64_t tall, low, height;  // `tall` tiles of `height` rows, and then `low` tiles of one row less

  RowTiles(int64_t rows, int64_t most) {
    const int64_t tiles = rows <= most ? 1 : ceil_div(rows, most);
    height = tiles == 1 ? rows : ceil_div(rows, tiles);
    low = tiles * height - rows;
    tall = tiles - low;
  }

  // fn(first row, tiles, height) for each of the heights.
  template <class Fn>
  FASTCTR_INLINE void for_heights(const Fn& fn) const {
    for (int lower = 0; lower <= (low > 0); ++lower)
      fn(lower * tall * height, lower ? low : tall, height - lower);
  }

  // fn(first row, height) for each tile.
  template <class Fn>
  FASTCTR_INLINE void for_each(const Fn& fn) const {
    for (int64_t tile = 0; tile < tall + low; ++tile)
      fn(tile * height - std::max<int64_t>(tile - tall, 0), height - (tile >= tall));
  }
};

}  // namespace fastctr::cpu::FASTCTR_ISA
