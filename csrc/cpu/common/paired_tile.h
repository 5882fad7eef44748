// Tiles of a single vector, as for D = 16 on AVX-512. The plain loop loads an element of a for every
// multiply-add, and so waits for loads. These load two neighbours at once, into alternate lanes, and sort the
// lanes out at the end.
#pragma once

#include "cpu/common/tile.h"

namespace fastctr::cpu::FASTCTR_ISA {

// The two floats at `source`, repeated across a vector.
FASTCTR_INLINE Vec<float> splat_pair(const float* source) {
  const uint64_t pair = reinterpret_cast<const detail::Unaligned<uint64_t>*>(source)->value;
  return bits_as<Vec<float>>(splat<kLanes<uint64_t>>(pair));
}

// The tile = a[Rows,k] b[k,1], for k > 1 and a whose rows are dense. Two terms go at once, so even and odd
// ones are summed apart.
template <int Rows>
FASTCTR_INLINE void multiply_paired_terms(Tile<Rows, 1, float>& tile, int64_t k, Strided<float> a,
                                          const float* b, int64_t ldb) {
  static constexpr int N = kLanes<float>;
  FASTCTR_ASSERT(k > 1 && a.column_stride == 1);
  // Lane by lane, in each group of four columns: two terms of columns 0 and 1, and two terms of columns 2
  // and 3.
  Tile<Rows, 2, float> halves;
  Column<Rows, float> column(a);
  for (; k > 1; k -= 2, b += 2 * ldb) {
    const Vec<float> first = load(b), second = load(b + ldb);
    const Vec<float> low = shuffle<N>(first, second, [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * N; });
    const Vec<float> high =
        shuffle<N>(first, second, [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * N + 2; });
    unroll<Rows>([&](int i) FASTCTR_LAMBDA {
      const Vec<float> left = splat_pair(column[i]);
      halves.sum[i][0] += left * low;
      halves.sum[i][1] += left * high;
    });
    column.advance(2);
  }
  unroll<Rows>([&](int i) FASTCTR_LAMBDA {
    const Vec<float> low = halves.sum[i][0], high = halves.sum[i][1];
    tile.sum[i][0] = shuffle<N>(low, high, [](int n) { return n / 4 * 4 + n % 2 * 2 + n % 4 / 2 * N; }) +
                     shuffle<N>(low, high, [](int n) { return n / 4 * 4 + n % 2 * 2 + n % 4 / 2 * N + 1; });
  });
  if (k == 1) unroll<Rows>([&](int i) FASTCTR_LAMBDA { tile.sum[i][0] += *column[i] * load(b); });
}

// The same for a whose columns are dense. Two rows go at once, and each sum has the bits that the plain loop
// gives.
template <int Rows>
FASTCTR_INLINE void multiply_paired_rows(Tile<Rows, 1, float>& tile, int64_t k, Strided<float> a,
                                         const float* b, int64_t ldb) {
  static constexpr int N = kLanes<float>, kPairs = Rows / 2;
  FASTCTR_ASSERT(k > 0 && a.row_stride == 1);
  Tile<kPairs, 2, float> halves;  // two rows of the even columns, and two rows of the odd ones
  const float* column = a.data;
  do {
    const Vec<float> right = load(b);
    const Vec<float> even = shuffle<N>(right, right, [](int i) { return i & -2; });
    const Vec<float> odd = shuffle<N>(right, right, [](int i) { return i | 1; });
    unroll<kPairs>([&](int p) FASTCTR_LAMBDA {
      const Vec<float> left = splat_pair(column + 2 * p);
      halves.sum[p][0] += left * even;
      halves.sum[p][1] += left * odd;
    });
    if constexpr (Rows % 2) tile.sum[Rows - 1][0] += column[Rows - 1] * right;
    column += a.column_stride;
    b += ldb;
  } while (--k > 0);
  unroll<kPairs>([&](int p) FASTCTR_LAMBDA {
    const Vec<float> even = halves.sum[p][0], odd = halves.sum[p][1];
    tile.sum[2 * p][0] = shuffle<N>(even, odd, [](int i) { return (i & -2) + i % 2 * N; });
    tile.sum[2 * p + 1][0] = shuffle<N>(even, odd, [](int i) { return (i | 1) + i % 2 * N; });
  });
}

}  // namespace fastctr::cpu::FASTCTR_ISA
