// The matrix products that carry the compute-bound ops. All are single-threaded, pack nothing, and expect the
// caller to hand them blocks that fit the cache.
#pragma once

#include "cpu/common/lookahead.h"
#include "cpu/common/move.h"
#include "cpu/common/tile.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
inline constexpr int kPanel = 2 * kLanes<T>;

// The columns that `gemm` takes at a time: a whole number of panels.
template <class T>
inline constexpr int kStrip = kTiles<T>.vectors * kLanes<T>;

// Several products of one shape, and the elements from each one's matrices to the next one's. Small products
// cost less in one call than in many.
struct Repeat {
  int64_t count = 1, a = 0, b = 0, c = 0;
};

struct GemmOptions {
  bool add = false;  // to what c holds
  Repeat repeat = {};
  Lookahead* ahead = nullptr;  // is told of the multiply-adds, by the vector
};

// c[m,n] = a[m,k] b[k,n]. Each row of b is read to the end of its last vector; what lies there reaches no
// result. A strip of b stays in L1 while a streams by.
template <class T>
void gemm(int64_t m, int64_t n, int64_t k, Strided<T> a, const T* b, int64_t ldb, T* c, int64_t ldc,
          const GemmOptions& options = {});

// c[m,n] = a[m,k] b[n,k]^T, for any sizes. The vectors lie along k, so it suits a long k and needs no wide n.
template <class T>
void dots(int64_t m, int64_t n, int64_t k, const T* a, int64_t lda, const T* b, int64_t ldb, T* c,
          int64_t ldc);

// The same for one row of a, with k at least kLanes, and b read in whatever dtype it is stored.
template <class T>
void row_dots(int64_t n, int64_t k, const T* a, Source b, T* c);

}  // namespace fastctr::cpu::FASTCTR_ISA
