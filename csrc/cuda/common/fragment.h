// Matrices in a warp's registers, for kernels that form operands and use sums where they lie.
//
// Lane 4g + t holds the entries (g, 2t) and (g, 2t + 1) of every 8 x 8 square, of operands and sums alike. So
// the sums of one product are an operand of the next. T is Half, BFloat, or float for TF32. TF32 takes the
// depth in another order than its instruction names, which cancels out between the two operands.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "cuda/common/tensor_cores.h"

namespace fastctr::gpu {

inline constexpr int kSquare = 8;

// One element of an input, or else zero.
template <class T>
FASTCTR_DEVICE Fetched<T> fetch_if(bool wanted, const T* source) {
  return same_bits<Fetched<T>>(load_if<sizeof(T)>(wanted, source));
}

template <class T>
struct Square {
  static constexpr bool kTf32 = std::is_same_v<T, float>;
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;  // in 16 bits

  Vec<unsigned, sizeof(T) / 2> words{};

  // This lane's entries, as they are. In TF32 they are yet to be `rounded`.
  static FASTCTR_DEVICE Square of(T first, T second) { return same_bits<Square>(Vec<T, 2>{first, second}); }
  static FASTCTR_DEVICE Square at(const T* pair) {
    return {load<sizeof(T) / 2>(reinterpret_cast<const unsigned*>(pair))};
  }

  static FASTCTR_DEVICE Square both(T value) {
    if constexpr (kTf32) {
      return of(value, value);
    } else if constexpr (std::is_same_v<T, Half>) {
      return same_bits<Square>(__half2half2(value));
    } else {
      return same_bits<Square>(__bfloat162bfloat162(value));
    }
  }

  // This lane's entries, rounded to an operand.
  static FASTCTR_DEVICE Square nearest(float first, float second) {
    if constexpr (kTf32) {
      return of(round_to_tf32(first), round_to_tf32(second));
    } else {
      return same_bits<Square>(narrow<T>(Vec<float, 2>{first, second}));
    }
  }

  FASTCTR_DEVICE T operator[](int e) const { return same_bits<Vec<T, 2>>(words)[e]; }

  FASTCTR_DEVICE Square rounded() const {
    if constexpr (kTf32) return nearest((*this)[0], (*this)[1]);
    return *this;
  }

  // Entry by entry, rounded to an operand.
  FASTCTR_DEVICE Square operator*(const Square& other) const {
    if constexpr (kTf32) {
      return nearest((*this)[0] * other[0], (*this)[1] * other[1]);
    } else {
      return same_bits<Square>(__hmul2(same_bits<Pair>(words), same_bits<Pair>(other.words)));
    }
  }

  FASTCTR_DEVICE Square transposed() const {
    if constexpr (kTf32) {  // the low and the high halves of the floats go as two matrices
      constexpr unsigned kLows = 0x5410, kHighs = 0x7632;
      const unsigned lows = movmatrix(__byte_perm(words[0], words[1], kLows));
      const unsigned highs = movmatrix(__byte_perm(words[0], words[1], kHighs));
      return {{__byte_perm(lows, highs, kLows), __byte_perm(lows, highs, kHighs)}};
    } else {
      return {{movmatrix(words[0])}};
    }
  }
};

// An operand of 16 rows by a depth of 16.
template <class T>
struct Fragment {
  Square<T> at[2][2];  // [half of the rows][half of the depth]

  // As an operand of `To`, which is T or float.
  template <class To = T>
  FASTCTR_DEVICE Fragment<To> rounded() const {
    Fragment<To> result;
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const Square<T>& square = at[q / 2][q % 2];
      if constexpr (std::is_same_v<To, T>) {
        result.at[q / 2][q % 2] = square.rounded();
      } else {
        result.at[q / 2][q % 2] = Square<To>::of(widen(square[0]), widen(square[1]));
      }
    }
    return result;
  }

  FASTCTR_DEVICE Fragment transposed() const {
    return {{{at[0][0].transposed(), at[1][0].transposed()}, {at[0][1].transposed(), at[1][1].transposed()}}};
  }
};

// The fragment of `entry(row, depth)`.
template <class T, class Entry>
FASTCTR_DEVICE Fragment<T> gather(Entry entry) {
  Fragment<T> fragment;
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    const int row = q / 2 * kSquare + quad_id(), depth = q % 2 * kSquare + 2 * quad_lane();
    fragment.at[q / 2][q % 2] = Square<T>::nearest(entry(row, depth), entry(row, depth + 1));
  }
  return fragment;
}

// 16 x 16 sums. Element i of a half is in row g + 8 (i / 2) and column 2t + i % 2.
struct Sums {
  float halves[2][4] = {};  // of eight columns

  template <class T>
  FASTCTR_DEVICE Square<T> square(int row_half, int column_half) const {
    return Square<T>::nearest(halves[column_half][2 * row_half], halves[column_half][2 * row_half + 1]);
  }
  template <class T>
  FASTCTR_DEVICE Fragment<T> operand() const {
    return {{{square<T>(0, 0), square<T>(0, 1)}, {square<T>(1, 0), square<T>(1, 1)}}};
  }

  // Calls `visit(row, column, sum)` for this lane's sums.
  template <class Visit>
  FASTCTR_DEVICE void each(Visit visit) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      visit(quad_id() + e % 4 / 2 * kSquare, e / 4 * kSquare + 2 * quad_lane() + e % 2, halves[e / 4][e % 4]);
    }
  }

  // Writes the first `rows` to lines that are aligned to pairs.
  template <class T>
  FASTCTR_DEVICE void write(T* corner, int stride, int rows) const {
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const int row = quad_id() + q % 2 * kSquare;
      const Vec<float, 2> pair{halves[q / 2][q % 2 * 2], halves[q / 2][q % 2 * 2 + 1]};
      if (row < rows) store(corner + row * stride + q / 2 * kSquare + 2 * quad_lane(), narrow<T>(pair));
    }
  }
};

// sums += a b^T, for eight rows of b.
template <class T>
FASTCTR_DEVICE void multiply(float (&sums)[4], const Fragment<T>& a, const Square<T> (&b)[2]) {
  if constexpr (Square<T>::kTf32) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto &top = a.at[0][half].words, &bottom = a.at[1][half].words;
      mma<T>(sums, {top[0], bottom[0], top[1], bottom[1]}, {b[half].words[0], b[half].words[1]});
    }
  } else {
    mma<T>(sums, {a.at[0][0].words[0], a.at[1][0].words[0], a.at[0][1].words[0], a.at[1][1].words[0]},
           {b[0].words[0], b[1].words[0]});
  }
}

// sums += a b^T
template <class T>
FASTCTR_DEVICE void multiply(Sums& sums, const Fragment<T>& a, const Fragment<T>& b) {
  multiply(sums.halves[0], a, b.at[0]);
  multiply(sums.halves[1], a, b.at[1]);
}

// Which operand of `multiply` a fragment is read for. The values are the same, but each wants other squares
// in adjacent registers.
enum class Role { left, right };

// With ldmatrix, from the rows `row_at(r)`.
template <class T, Role For, bool Transposed, class RowAt>
FASTCTR_DEVICE Fragment<T> read_matrices(RowAt row_at) {
  constexpr bool kDownFirst = (For == Role::left) != Transposed;  // in memory
  const int quarter = lane_id() / kSquare;
  const int down = kDownFirst ? quarter % 2 : quarter / 2, across = kDownFirst ? quarter / 2 : quarter % 2;
  unsigned words[4];
  ldmatrix<Transposed>(words, row_at(down * kSquare + lane_id() % kSquare) + across * kSquare);
  Fragment<T> fragment;
#pragma unroll
  for (int q = 0; q < 4; ++q)
    fragment.at[q / 2][q % 2].words[0] = words[For == Role::left ? q % 2 * 2 + q / 2 : q];
  return fragment;
}

// A fragment from shared memory, whose row r starts at `row_at(r)`, aligned to 16 bytes. Lines that are eight
// elements longer than a multiple of 16 have no bank conflict.
template <class T, Role For = Role::left, class RowAt>
FASTCTR_DEVICE Fragment<T> read_rows(RowAt row_at) {
  if constexpr (Square<T>::kTf32) {
    const auto square = [&](int down, int across) {
      return Square<T>::at(row_at(quad_id() + down) + across + 2 * quad_lane());
    };
    return {{{square(0, 0), square(0, kSquare)}, {square(kSquare, 0), square(kSquare, kSquare)}}};
  } else {
    return read_matrices<T, For, false>(row_at);
  }
}

template <Role For = Role::left, class T>
FASTCTR_DEVICE Fragment<T> read_rows(const T* corner, int stride) {
  return read_rows<T, For>([=](int row) { return corner + row * stride; });
}

// The transpose of such a fragment.
template <class T, Role For = Role::right, class RowAt>
FASTCTR_DEVICE Fragment<T> read_columns(RowAt row_at) {
  if constexpr (Square<T>::kTf32) {
    const auto square = [&](int across, int down) {
      const int row = down + 2 * quad_lane(), column = across + quad_id();
      return Square<T>::of(row_at(row)[column], row_at(row + 1)[column]);
    };
    return {{{square(0, 0), square(0, kSquare)}, {square(kSquare, 0), square(kSquare, kSquare)}}};
  } else {
    return read_matrices<T, For, true>(row_at);
  }
}

template <Role For = Role::right, class T>
FASTCTR_DEVICE Fragment<T> read_columns(const T* corner, int stride) {
  return read_columns<T, For>([=](int row) { return corner + row * stride; });
}

// A fragment in memory as the lanes hold it, which a warp moves in whole runs of 512 bytes.
template <class T>
struct StoredFragment {
  static constexpr int kRuns = sizeof(T) / 2;
  uint4 runs[kRuns][kLanes];

  FASTCTR_DEVICE Fragment<T> read() const {
    Vec<uint4, kRuns> own;
#pragma unroll
    for (int r = 0; r < kRuns; ++r) own[r] = runs[r][lane_id()];
    return same_bits<Fragment<T>>(own);
  }
  FASTCTR_DEVICE void write(const Fragment<T>& fragment) {
    const auto own = same_bits<Vec<uint4, kRuns>>(fragment);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) runs[r][lane_id()] = own[r];
  }
};

// A matrix in global memory, over fewer than 2^31 elements, whose rows are aligned to pairs. Fragments come
// straight from a const one, with zeros past its edges, and are yet to be `rounded`.
template <class Element>
struct PairedMatrix {
  using T = std::remove_const_t<Element>;
  Element* data;
  int rows, columns, stride = columns;

  // The pair that lies `down` and `across` from this lane's own at (row, column). Loads that share a row and
  // a column so share the arithmetic of their address.
  FASTCTR_DEVICE Square<T> pair(int row, int column, int down, int across) const {
    static_assert(std::is_const_v<Element>);
    const T* own = data + (row * stride + column);
    return same_bits<Square<T>>(load_if<2 * sizeof(T)>(row + down < rows && column + across < columns,
                                                       own + int64_t{stride} * down + across));
  }

  FASTCTR_DEVICE Square<T> square(int top, int left, int down = 0, int across = 0) const {
    return pair(top + quad_id(), left + 2 * quad_lane(), down, across);
  }

  FASTCTR_DEVICE Fragment<T> fragment(int top, int left) const {
    return {{{square(top, left), square(top, left, 0, kSquare)},
             {square(top, left, kSquare), square(top, left, kSquare, kSquare)}}};
  }

  // The transpose of 16 x 16, with the even columns as its first eight rows. That takes no exchange between
  // lanes, and as the second operand it leaves each lane the sums of four adjacent columns.
  FASTCTR_DEVICE Fragment<T> interleaved(int top, int left) const {
    return interleave(to_interleave(top, left));
  }

  // The same in two steps, of which only the second waits for the loads.
  FASTCTR_DEVICE Fragment<T> to_interleave(int top, int left) const {
    const int row = top + 2 * quad_lane(), column = left + 2 * quad_id();
    return {{{pair(row, column, 0, 0), pair(row, column, kSquare, 0)},
             {pair(row, column, 1, 0), pair(row, column, kSquare + 1, 0)}}};
  }
  static FASTCTR_DEVICE Fragment<T> interleave(const Fragment<T>& pairs) {
    Fragment<T> fragment;
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      fragment.at[q / 2][q % 2] = Square<T>::of(pairs.at[0][q % 2][q / 2], pairs.at[1][q % 2][q / 2]);
    }
    return fragment;
  }

  // Writes the sums of a product with an `interleaved` operand, or adds them.
  FASTCTR_DEVICE void write_interleaved(int top, int left, const Sums& sums, bool add = false) const {
    const int row = top + quad_id(), column = left + 4 * quad_lane();
    T* own = data + (row * stride + column);
    const auto write = [&]<int Run>(Constant<Run>) {
#pragma unroll
      for (int part = 0; part < 8 / Run; ++part) {
        const int half = part * Run / 4, first = part * Run % 4;
        if (row + half * kSquare >= rows || column + first >= columns) continue;
        T* target = own + half * kSquare * stride + first;
        Fetched<T, Run> before;
        if (add) before.fetch(target);
        Vec<float, Run> values;
#pragma unroll
        for (int e = 0; e < Run; ++e) {
          values[e] = sums.halves[e % 2][2 * half + (first + e) / 2];
          if (add) values[e] += before[e];
        }
        store_global(target, narrow<T>(values));
      }
    };
    aligned(data, columns | stride, 4) ? write(Constant<4>{}) : write(Constant<2>{});
  }
};

// Host: whether every sample of some tensors of [B,rows,columns] is a PairedMatrix. A null tensor's are.
template <class T>
bool are_paired(std::initializer_list<Input> tensors, int64_t rows, int64_t columns) {
  const auto is_aligned = [&](Input view) { return aligned(view.sample<T>(0), view.stride | columns, 2); };
  return std::ranges::all_of(tensors, is_aligned) && fits_int(rows + 4 * kFragment, columns + kFragment);
}

}  // namespace fastctr::gpu
