#include "cpu/common/gemm.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// Rows x n dot products, Rows x 4 at a time, over k >= N. A ragged end is read as the last N elements, with
// those already counted set to zero. A ragged last tile overlaps the one before it, or repeats a row of b.
template <int Rows, int N, class T, class S>
[[gnu::noinline]] void dot_rows(int64_t n, int64_t k, const T* a, int64_t lda, const S* b, int64_t ldb, T* c,
                                int64_t ldc) {
  using V = Vec<T, N>;
  const auto fresh = last_lanes<V>(k % N);
  const int64_t whole = k - k % N;
  int64_t row[4];
  unroll<4>([&](int q) FASTCTR_LAMBDA { row[q] = std::min<int64_t>(q, n - 1) * ldb; });

  cover<4>(std::max<int64_t>(n, 4), [&](int64_t j) FASTCTR_LAMBDA {
    const S* right = b + j * ldb;
    Vec<T, 4> total[Rows] = {};
    for (int64_t first = 0; first < k; first += kLaneBlock<N>) {
      V sum[Rows * 4] = {};
      const auto step = [&](const auto& read) FASTCTR_LAMBDA {
        V left[Rows];
        unroll<Rows>([&](int i) FASTCTR_LAMBDA { left[i] = read(a + i * lda); });
        unroll<4>([&](int q) FASTCTR_LAMBDA {
          const V v = read(right + row[q]);
          unroll<Rows>([&](int i) FASTCTR_LAMBDA { sum[i * 4 + q] += left[i] * v; });
        });
      };
      const int64_t end = std::min(whole, first + kLaneBlock<N>);
      if (first == 0 && whole < k)
        step([&](const auto* v) FASTCTR_LAMBDA { return fresh ? load<N>(v + k - N) : V{}; });
      for (int64_t p = first; p < end; p += N)
        step([&](const auto* v) FASTCTR_LAMBDA { return load<N>(v + p); });
      unroll<Rows>([&](int i) FASTCTR_LAMBDA {
        total[i] += sum_lanes(sum[i * 4], sum[i * 4 + 1], sum[i * 4 + 2], sum[i * 4 + 3]);
      });
    }
    unroll<Rows>([&](int i) FASTCTR_LAMBDA {
      if (n >= 4) return store(c + i * ldc + j, total[i]);
      unroll<3>([&](int q) FASTCTR_LAMBDA {
        if (q < n) c[i * ldc + q] = total[i][q];
      });
    });
  });
}

}  // namespace

template <class T>
void dots(int64_t m, int64_t n, int64_t k, const T* a, int64_t lda, const T* b, int64_t ldb, T* c,
          int64_t ldc) {
  FASTCTR_ASSERT(m > 0 && n > 0 && k > 0);
  with_width<kLanes<T>>(k, [&]<int N>() {
    for (int64_t i = 0; i < m; i += kDotRows) {
      with_count<kDotRows>(
          m - i, [&]<int Rows>() { dot_rows<Rows, N>(n, k, a + i * lda, lda, b, ldb, c + i * ldc, ldc); });
    }
  });
}

template <class T>
void row_dots(int64_t n, int64_t k, const T* a, Source b, T* c) {
  FASTCTR_ASSERT(n > 0 && k >= kLanes<T>);
  with_dtype(b.dtype, [&]<class S>() {
    if constexpr (std::is_same_v<Real<S>, T>)
      dot_rows<1, kLanes<T>>(n, k, a, 0, static_cast<const S*>(b.data), b.ld, c, 0);
  });
}

template decltype(row_dots<float>) row_dots<float>;
template decltype(row_dots<double>) row_dots<double>;
template decltype(dots<float>) dots<float>;
template decltype(dots<double>) dots<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
