// The two matrix products that carry the compute-bound ops. Both are single-threaded, pack nothing, and
// expect the caller to hand them blocks that fit the cache.
#pragma once

#include "cpu/common/move.h"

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

// The same for one row of a, with k at least kLanes, and b read in whatever dtype it is stored.
template <class T>
void row_dots(int64_t n, int64_t k, const T* a, Source b, T* c);

// The rows of a that `dots` takes at a time.
inline constexpr int kDotRows = 3;

}  // namespace fastctr::cpu::FASTCTR_ISA
