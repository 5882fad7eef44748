#include "cpu/common/gemm.h"

#include "cpu/common/first_lanes.h"
#include "cpu/common/paired_tile.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// Tiles of one shape, one below the other, in each of some repeats.
template <class T>
struct Job {
  int64_t tiles, columns, k;
  Strided<T> a;
  const T* b;
  int64_t ldb;
  T* c;
  int64_t ldc;
  GemmOptions options;
};

// The inner loop of a tile: that of tile.h, or one of paired_tile.h.
enum class Loop { plain, paired_terms, paired_rows };

template <int Rows, int Vectors, Loop loop, class T>
[[gnu::noinline]] void run_tiles(const Job<T>& job) {
  constexpr int N = kLanes<T>, kLast = Vectors - 1;
  const FirstLanes<T> last = last_vector_of<T>(job.columns);
  const Repeat& repeat = job.options.repeat;
  const int64_t ldc = job.ldc;
  for (int64_t r = 0; r < repeat.count; ++r) {
    Strided<T> a{job.a.data + r * repeat.a, job.a.row_stride, job.a.column_stride};
    const T* b = job.b + r * repeat.b;
    T* c = job.c + r * repeat.c;
    for (int64_t left = job.tiles; left > 0; --left, a = a.at(Rows), c += Rows * ldc) {
      if (job.options.ahead) job.options.ahead->advance(Rows * Vectors * job.k);
      for (int i = 0; Vectors > 1 && job.k > kShortDepth && i < Rows; ++i) {
        for (int j = 0; j < Vectors * N; j += kLine<T>) __builtin_prefetch(c + i * ldc + j, 1);
      }
      Tile<Rows, Vectors, T> tile;
      if constexpr (loop == Loop::plain) tile.multiply(job.k, a, b, job.ldb);
      if constexpr (loop == Loop::paired_terms) multiply_paired_terms(tile, job.k, a, b, job.ldb);
      if constexpr (loop == Loop::paired_rows) multiply_paired_rows(tile, job.k, a, b, job.ldb);
      if (job.options.add) {
        for_rows<Rows>(c, ldc, [&](int i, const T* row) FASTCTR_LAMBDA {
          unroll<kLast>([&](int j) FASTCTR_LAMBDA { tile.sum[i][j] += load(row + j * N); });
          tile.sum[i][kLast] += last.load(row + kLast * N);
        });
      }
      for_rows<Rows>(c, ldc, [&](int i, T* row) FASTCTR_LAMBDA {
        unroll<kLast>([&](int j) FASTCTR_LAMBDA { store(row + j * N, tile.sum[i][j]); });
        last.store(row + kLast * N, tile.sum[i][kLast]);
      });
    }
  }
}

// Threads may cut a product's rows into other tiles, so the order of a sum must not depend on Rows.
template <int Rows, int Vectors, class T>
void run_job(const Job<T>& job) {
  if constexpr (Vectors == 1 && std::is_same_v<T, float> && kLeastPairedDepth > 0) {
    const bool deep = job.k >= kLeastPairedDepth;
    if (deep && job.a.column_stride == 1) return run_tiles<Rows, 1, Loop::paired_terms>(job);
    if constexpr (Rows >= kLeastPairedRows) {
      if (deep && job.a.row_stride == 1) return run_tiles<Rows, 1, Loop::paired_rows>(job);
    }
  }
  run_tiles<Rows, Vectors, Loop::plain>(job);
}

// run_job for each shape of tile, by its vectors and then its rows.
template <class T>
struct JobRunners {
  void (*by_shape[kTiles<T>.widest + 1][kTiles<T>.rows[1] + 1])(const Job<T>&) = {};

  constexpr JobRunners() { add<1, 1>(); }

  template <int Rows, int Vectors>
  constexpr void add() {
    by_shape[Vectors][Rows] = run_job<Rows, Vectors, T>;
    if constexpr (Rows < kTiles<T>.rows[Vectors]) {
      add<Rows + 1, Vectors>();
    } else if constexpr (Vectors < kTiles<T>.widest) {
      add<1, Vectors + 1>();
    }
  }
};

// The vectors of the next strip, out of those that are left. It leaves no single vector if it can help it.
template <class T>
int64_t strip_vectors(int64_t left) {
  constexpr TileShapes kShapes = kTiles<T>;
  if (left <= kShapes.widest) return left;
  return left == kShapes.vectors + 1 && kShapes.vectors > 2 ? kShapes.vectors - 1 : kShapes.vectors;
}

}  // namespace

template <class T>
void gemm(int64_t m, int64_t n, int64_t k, Strided<T> a, const T* b, int64_t ldb, T* c, int64_t ldc,
          const GemmOptions& options) {
  FASTCTR_ASSERT(m > 0 && n > 0 && k > 0 && (m == 1 || ldc >= n));
  static constexpr JobRunners<T> kRunners;
  Job<T> job{.ldb = ldb, .ldc = ldc, .options = options};
  for (int64_t p = 0; p < k; p += kSumBlock) {
    job.k = std::min(k - p, kSumBlock);
    job.options.add |= p > 0;
    for (int64_t j = 0, strips; j < n; j += strips * job.columns) {
      const int64_t vectors = strip_vectors<T>(ceil_div(n - j, kLanes<T>));
      job.columns = std::min(n - j, vectors * kLanes<T>);
      job.b = b + p * ldb + j;
      strips = 1;
      if (options.repeat.count == 1) {  // then strips repeat instead: all but the last two, which may differ
        strips = std::max<int64_t>((n - j) / kStrip<T> - 1, 1);
        if (k > kShortDepth) strips = 1;  // both heights should use a long strip while it is in L1
        job.options.repeat = {strips, 0, kStrip<T>, kStrip<T>};
      }
      RowTiles(m, kTiles<T>.rows[vectors]).for_heights([&](int64_t i, int64_t tiles, int64_t height) {
        job.tiles = tiles;
        job.a = a.at(i, p);
        job.c = c + i * ldc + j;
        kRunners.by_shape[vectors][height](job);
      });
    }
  }
}

template decltype(gemm<float>) gemm<float>;
template decltype(gemm<double>) gemm<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
