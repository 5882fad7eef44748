#include "cpu/common/gemm.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// Twelve sums, two vectors of b and a broadcast of a fill AVX2's sixteen registers.
constexpr int kTileRows = 6;

// Up to this k, a tile is over too soon to hide a fetch or a call.
constexpr int64_t kShortDepth = 32;

// fn(i, row) down the rows with one pointer. Left to itself, the compiler keeps a pointer for each on the
// stack.
template <int Rows, class T, class Fn>
FASTCTR_INLINE void for_rows(T* row, int64_t ld, const Fn& fn) {
  unroll<Rows>([&](int i) FASTCTR_LAMBDA {
    asm("" : "+r"(row));
    fn(i, row);
    row += ld;
  });
}

// `tiles` tiles of Rows rows, one below the other, in each panel of Vectors vectors up to column n.
template <int Rows, int Vectors, class T>
[[gnu::noinline]] void gemm_tiles(int64_t tiles, int64_t n, int64_t k, const T* left, int64_t lda,
                                  int64_t stride, const T* b, int64_t ldb, T* out, int64_t ldc, bool add) {
  constexpr int N = kLanes<T>;
  for (const T* end = b + n; b < end; b += Vectors * N, out += Vectors * N) {
    const T* a = left;
    T* c = out;
    for (int64_t tile = 0; tile < tiles; ++tile, a += Rows * lda, c += Rows * ldc) {
      if (k > kShortDepth)
        for_rows<Rows>(c, ldc, [](int, T* row) FASTCTR_LAMBDA { __builtin_prefetch(row, 1); });
      Vec<T> sum[Rows * Vectors];
      const T *column = a, *line = b;
      const auto step = [&](const auto& update) FASTCTR_LAMBDA {
        Vec<T> right[Vectors];
        unroll<Vectors>([&](int j) FASTCTR_LAMBDA { right[j] = load(line + j * N); });
        unroll<Rows * Vectors>(
            [&](int t) FASTCTR_LAMBDA { update(sum[t], column[t / Vectors * lda], right[t % Vectors]); });
        column += stride, line += ldb;
      };
      step([](Vec<T>& total, T u, Vec<T> v) FASTCTR_LAMBDA { total = u * v; });

#pragma GCC unroll 2
      for (int64_t p = k - 1; p > 0; --p)
        step([](Vec<T>& total, T u, Vec<T> v) FASTCTR_LAMBDA { total += u * v; });
      if (add) {
        for_rows<Rows>(c, ldc, [&](int i, T* row) FASTCTR_LAMBDA {
          unroll<Vectors>(
              [&](int j) FASTCTR_LAMBDA { store(row + j * N, sum[i * Vectors + j] + load(row + j * N)); });
        });
      } else {
        for_rows<Rows>(c, ldc, [&](int i, T* row) FASTCTR_LAMBDA {
          unroll<Vectors>([&](int j) FASTCTR_LAMBDA { store(row + j * N, sum[i * Vectors + j]); });
        });
      }
    }
  }
}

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

// The rows go in tiles of two neighbouring heights. A last tile of one or two rows would have too few sums to
// hide the latency of a multiply-add.
template <class T>
void gemm(int64_t m, int64_t n, int64_t k, Strided<T> a, const T* b, int64_t ldb, T* c, int64_t ldc,
          bool add) {
  const int64_t tiles = ceil_div(m, kTileRows), height = ceil_div(m, tiles), low = tiles * height - m;
  const int64_t panels = n - n % kPanel<T>,
                group = k <= kShortDepth ? 8 * kPanel<T> : kPanel<T>;  // of columns that stay in L1
  for (int64_t p = 0; p < k; p += kSumBlock, add = true) {
    for (int64_t j = 0, columns; j < n; j += columns) {
      columns = j < panels ? std::min(group, panels - j) : kLanes<T>;
      const auto run = [&](int64_t count, int64_t rows, int64_t i) FASTCTR_LAMBDA {
        with_count<kTileRows>(rows, [&]<int Rows>() FASTCTR_LAMBDA {
          (j < panels ? gemm_tiles<Rows, 2, T>
                      : gemm_tiles<Rows, 1, T>)(count, columns, std::min(k - p, kSumBlock),
                                                a.data + i * a.row_stride + p * a.column_stride, a.row_stride,
                                                a.column_stride, b + p * ldb + j, ldb, c + i * ldc + j, ldc,
                                                add);
        });
      };
      run(tiles - low, height, 0);
      if (low) run(low, height - 1, (tiles - low) * height);
    }
  }
}

template <class T>
void dots(int64_t m, int64_t n, int64_t k, const T* a, int64_t lda, const T* b, int64_t ldb, T* c,
          int64_t ldc) {
  with_width<kLanes<T>>(k, [&]<int N>() {
    for (int64_t i = 0; i < m; i += kDotRows) {
      with_count<kDotRows>(
          m - i, [&]<int Rows>() { dot_rows<Rows, N>(n, k, a + i * lda, lda, b, ldb, c + i * ldc, ldc); });
    }
  });
}

template <class T>
void row_dots(int64_t n, int64_t k, const T* a, Source b, T* c) {
  with_dtype(b.dtype, [&]<class S>() {
    if constexpr (std::is_same_v<Real<S>, T>)
      dot_rows<1, kLanes<T>>(n, k, a, 0, static_cast<const S*>(b.data), b.ld, c, 0);
  });
}

template decltype(row_dots<float>) row_dots<float>;
template decltype(row_dots<double>) row_dots<double>;
template decltype(gemm<float>) gemm<float>;
template decltype(gemm<double>) gemm<double>;
template decltype(dots<float>) dots<float>;
template decltype(dots<double>) dots<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
