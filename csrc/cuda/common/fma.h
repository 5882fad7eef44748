// The product of 16 x 16 fragments on plain FMA, and the interface that tensor_cores.h gives the tensor cores
// too.
#pragma once

#include "cuda/common/warp.h"

namespace fastctr::gpu {

inline constexpr int kFragment = 16;

// Where the axis that a product sums over lies in an operand: [row][depth] or [depth][row].
enum class Depth { inner, outer };

// Lane l owns rows l % 8 and l % 8 + 8, and four columns from 4 * (l / 8). Each quarter of the warp then
// reads eight rows of A and a single place in B, with no bank conflict.
template <class T>
struct Fma {
  using Operand = T;  // what shared memory holds
  using Real = T;     // what sums are kept in
  static constexpr bool kCompiled = true, kTensorCores = false;
  static constexpr int kStep = 4;  // the depth of one `multiply`

  struct Sum {
    Vec<T, 4> rows[2];
  };
  template <Depth>
  struct A {
    T at[2][kStep];
  };
  template <Depth>
  struct B {
    T at[4][kStep];
  };

  static FASTCTR_DEVICE Operand operand(Real value) { return value; }
  static FASTCTR_DEVICE void clear(Sum& sum) { sum = {}; }

  template <Depth Order>
  static FASTCTR_DEVICE void read(A<Order>& a, const T* source, int stride) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (Order == Depth::inner) {
        const auto run = load<kStep>(source + row(i) * stride);
#pragma unroll
        for (int d = 0; d < kStep; ++d) a.at[i][d] = run[d];
      } else {
#pragma unroll
        for (int d = 0; d < kStep; ++d) a.at[i][d] = source[d * stride + row(i)];
      }
    }
  }

  template <Depth Order>
  static FASTCTR_DEVICE void read(B<Order>& b, const T* source, int stride) {
    constexpr bool kInner = Order == Depth::inner;
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const auto run = load<4>(source + line * stride + column() * (kInner ? stride : 1));
#pragma unroll
      for (int e = 0; e < 4; ++e) b.at[kInner ? line : e][kInner ? e : line] = run[e];
    }
  }

  // For an operand that was copied as it is, and so has not been through `operand`.
  template <class Fragment>
  static FASTCTR_DEVICE void round(Fragment&) {}

  template <Depth OrderA, Depth OrderB>
  static FASTCTR_DEVICE void multiply(Sum& sum, const A<OrderA>& a, const B<OrderB>& b) {
#pragma unroll
    for (int d = 0; d < kStep; ++d) {
#pragma unroll
      for (int e = 0; e < 8; ++e) sum.rows[e / 4][e % 4] += a.at[e / 4][d] * b.at[e % 4][d];
    }
  }

  static FASTCTR_DEVICE void add(Sum& sum, const Sum& more) {
#pragma unroll
    for (int e = 0; e < 8; ++e) sum.rows[e / 4][e % 4] += more.rows[e / 4][e % 4];
  }

  static FASTCTR_DEVICE void write(Real* target, int stride, const Sum& sum) {
#pragma unroll
    for (int i = 0; i < 2; ++i) store(target + row(i) * stride + column(), sum.rows[i]);
  }

  static FASTCTR_DEVICE void read_sum(Sum& sum, const Real* source, int stride) {
#pragma unroll
    for (int i = 0; i < 2; ++i) sum.rows[i] = load<4>(source + row(i) * stride + column());
  }

 private:
  static FASTCTR_DEVICE int row(int i) { return lane_id() % 8 + 8 * i; }
  static FASTCTR_DEVICE int column() { return lane_id() / 8 * 4; }
};

}  // namespace fastctr::gpu
