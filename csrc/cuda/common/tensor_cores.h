// The tensor cores, behind the interface of fma.h.
#pragma once

#include "cuda/common/fma.h"
#include "cuda/common/mma.h"

namespace fastctr::gpu {

// T is Half, BFloat, or float for TF32. Operands are read from shared memory, in lines aligned to 16 bytes.
template <class T>
struct Mma {
  using Operand = T;
  using Real = float;
  static constexpr bool kCompiled = kSm80Code || std::is_same_v<T, Half>, kTensorCores = true;
  static constexpr bool kTf32 = std::is_same_v<T, float>;
  static constexpr int kStep = 2 * kWidest<T>;

  struct Sum {
    float halves[2][4];  // of eight columns
  };
  template <Depth>
  struct A {
    unsigned words[4];
  };
  template <Depth>
  struct B {
    unsigned words[4];  // two for each half of the sum
  };

  static FASTCTR_DEVICE Operand operand(Real value) {
    if constexpr (kTf32) value = round_to_tf32(value);
    return narrow<T>(value);
  }

  static FASTCTR_DEVICE void clear(Sum& sum) { sum = {}; }

  template <Depth Order>
  static FASTCTR_DEVICE void read(A<Order>& a, const T* source, int stride) {
    read_words<Order, /*RowsFirst=*/true>(a.words, source, stride);
  }
  template <Depth Order>
  static FASTCTR_DEVICE void read(B<Order>& b, const T* source, int stride) {
    read_words<Order, /*RowsFirst=*/false>(b.words, source, stride);
  }

  template <class Side>
  static FASTCTR_DEVICE void round([[maybe_unused]] Side& side) {
    if constexpr (kTf32) {
#pragma unroll
      for (unsigned& word : side.words) word = __float_as_uint(round_to_tf32(__uint_as_float(word)));
    }
  }

  template <Depth OrderA, Depth OrderB>
  static FASTCTR_DEVICE void multiply(Sum& sum, const A<OrderA>& a, const B<OrderB>& b) {
    mma<T>(sum.halves[0], a.words, {b.words[0], b.words[1]});
    mma<T>(sum.halves[1], a.words, {b.words[2], b.words[3]});
  }

  static FASTCTR_DEVICE void write(Real* target, int stride, const Sum& sum) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float* pair = sum.halves[quarter / 2] + quarter % 2 * 2;
      store<2>(target + place_of(quarter, stride), {pair[0], pair[1]});
    }
  }

  static FASTCTR_DEVICE void read_sum(Sum& sum, const Real* source, int stride) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const auto pair = load<2>(source + place_of(quarter, stride));
      sum.halves[quarter / 2][quarter % 2 * 2] = pair[0];
      sum.halves[quarter / 2][quarter % 2 * 2 + 1] = pair[1];
    }
  }

 private:
  static FASTCTR_DEVICE int place_of(int quarter, int stride) {
    return (quad_id() + quarter % 2 * 8) * stride + quarter / 2 * 8 + 2 * quad_lane();
  }

  // The four quarters of 16 rows by a step. `RowsFirst` says which way the second one lies from the first.
  template <Depth Order, bool RowsFirst>
  static FASTCTR_DEVICE void read_words(unsigned (&words)[4], const T* source, int stride) {
    const auto row_of = [](int quarter) { return (RowsFirst ? quarter % 2 : quarter / 2) * 8; };
    const auto depth_of = [](int quarter) { return (RowsFirst ? quarter / 2 : quarter % 2) * kWidest<T>; };
    const int quarter = lane_id() / 8, line = lane_id() % 8;
    if constexpr (Order == Depth::inner) {
      ldmatrix<false>(words, source + (row_of(quarter) + line) * stride + depth_of(quarter));
    } else if constexpr (!kTf32) {
      ldmatrix<true>(words, source + (depth_of(quarter) + line) * stride + row_of(quarter));
    } else {
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        words[q] = __float_as_uint(source[(depth_of(q) + quad_lane()) * stride + row_of(q) + quad_id()]);
      }
    }
  }
};

}  // namespace fastctr::gpu
