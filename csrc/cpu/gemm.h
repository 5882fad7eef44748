// The two matrix products that carry the compute-bound ops. Both are single-threaded, pack nothing, and
// expect the caller to hand them blocks that fit the cache.
#pragma once

#include "cpu/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {

// The columns of a register tile: two vectors.
template <class T>
inline constexpr int kPanel = 2 * kLanes<T>;

// The left operand of `gemm`. It is read an element at a time, so any strides will do.
template <class T>
struct Strided {
  const T* data;
  int64_t row_stride, column_stride = 1;
};

template <class T>
Strided<T> transposed(const T* data, int64_t ld) {
  return {data, 1, ld};
}

// c[m,n] = a[m,k] b[k,n], or c += that. `n` is a multiple of kLanes. A panel of b stays in L1 while a streams
// by.
template <class T>
void gemm(int64_t m, int64_t n, int64_t k, Strided<T> a, const T* b, int64_t ldb, T* c, int64_t ldc,
          bool add = false);

// c[m,n] = a[m,k] b[n,k]^T, for any sizes. The vectors lie along k, so it suits a long k and needs no wide n.
template <class T>
void dots(int64_t m, int64_t n, int64_t k, const T* a, int64_t lda, const T* b, int64_t ldb, T* c,
          int64_t ldc);

// The rows of a that `dots` takes at a time.
inline constexpr int kDotRows = 3;

// The sum of term<N>(i), the N terms from i on, over [0, length).
template <class T, class Term>
FASTCTR_INLINE T sum_terms(int64_t length, const Term& term) {
  constexpr int N = kLanes<T>;
  const int64_t whole = length - length % N;
  Vec<T> total = {};
  for (int64_t first = 0; first < whole; first += kSumBlock * N) {
    Vec<T> sum = {};
    for (int64_t i = first; i < std::min(whole, first + kSumBlock * N); i += N)
      sum += term.template operator()<N>(i);
    total += sum;
  }
  Vec<T, 1> rest = {};
  for (int64_t i = whole; i < length; ++i) rest += term.template operator()<1>(i);
  return (fold<1>(total) + rest)[0];
}

template <class T>
FASTCTR_INLINE T dot(int64_t length, const T* a, const T* b) {
  return sum_terms<T>(length,
                      [=]<int N>(int64_t i) FASTCTR_LAMBDA { return load<N>(a + i) * load<N>(b + i); });
}

}  // namespace fastctr::cpu::FASTCTR_ISA
