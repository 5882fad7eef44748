#include "cpu/common/products.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// With no depth, for Vectors vectors of columns.
template <int Vectors, class T>
void form_flat(Pairs pairs, Range rows, int64_t stride, const T* u, const T* x, T* z, int64_t ldz) {
  constexpr int N = kLanes<T>;
  for (int64_t k = rows.begin; k < rows.end; ++k) {
    Vec<T> left[Vectors];
    unroll<Vectors>([&](int t) FASTCTR_LAMBDA { left[t] = load(u + k * stride + t * N); });
    const T* right = x + pairs.first(k) * stride;
    for (int64_t f = pairs.first(k); f < pairs.fields; ++f, right += stride, z += ldz)
      unroll<Vectors>([&](int t) FASTCTR_LAMBDA { store(z + t * N, left[t] * load(right + t * N)); });
  }
}

// Tiles of kDotRows rows by 4 fields, a vector of columns at a time. Past an edge a tile repeats its last row
// or field, and stores only the pairs that exist.
template <class T>
void form_deep(Pairs pairs, Range rows, LaneLayout layout, const T* u, const T* x, T* z, int64_t ldz,
               int64_t columns, bool add) {
  constexpr int R = kDotRows;
  const int64_t origin = pairs.start(rows.begin), end = layout.depth * layout.depth_stride;
  for (int64_t k = rows.begin; k < rows.end; k += R) {
    const T* left[R];
    int64_t first[R], slot[R];  // a row's first field, and where in z its field 0 would go
    unroll<R>([&](int i) FASTCTR_LAMBDA {
      const int64_t row = std::min(k + i, rows.end - 1);
      left[i] = u + row * layout.row_stride;
      first[i] = row == k + i ? pairs.first(row) : pairs.fields;
      slot[i] = pairs.start(row) - origin - pairs.first(row);
    });
    for (int64_t lane = 0; lane < columns; lane += kLanes<T>) {
      for (int64_t f = first[0]; f < pairs.fields; f += 4) {
        const T* right[4];
        unroll<4>([&](int j) FASTCTR_LAMBDA {
          right[j] = x + std::min(f + j, pairs.fields - 1) * layout.row_stride;
        });
        Tile<R, 4, T> tile;
        for (int64_t r = lane; r < end; r += layout.depth_stride) {
          Vec<T> a[R];
          unroll<R>([&](int i) FASTCTR_LAMBDA { a[i] = load(left[i] + r); });
          unroll<4>([&](int j) FASTCTR_LAMBDA {
            const Vec<T> b = load(right[j] + r);
            unroll<R>([&](int i) FASTCTR_LAMBDA { tile.sum[i][j] += a[i] * b; });
          });
        }
        const bool inside = f >= first[R - 1] && f + 4 <= pairs.fields;
        unroll<R>([&](int i) FASTCTR_LAMBDA {
          int64_t at = (slot[i] + f) * ldz + lane;
          unroll<4>([&](int j) FASTCTR_LAMBDA {
            keep_in_register(at);
            if (inside || (f + j >= first[i] && f + j < pairs.fields))
              store(z + at, add ? tile.sum[i][j] + load(z + at) : tile.sum[i][j]);
            at += ldz;
          });
        });
      }
    }
  }
}

// The gradients from rows k to k + Rows, for Depth values of r and one vector of columns. The rows' u and du
// stay in registers, while x and dx go by once. `dz` starts at row k's first pair.
template <int Rows, int Depth, class T>
[[gnu::noinline]] void unform_rows(Pairs pairs, int64_t k, LaneLayout layout, const T* u, const T* x,
                                   const T* dz, int64_t ldz, T* du, T* dx) {
  const auto cell = [&](int64_t row, int r)
                        FASTCTR_LAMBDA { return row * layout.row_stride + r * layout.depth_stride; };
  Tile<Rows, Depth, T> left;
  left.each([&](int i, int r, Vec<T>& v) FASTCTR_LAMBDA { v = load(u + cell(k + i, r)); });
  int64_t slot[Rows];  // where in dz a row's field 0 would be
  unroll<Rows>([&](int i) FASTCTR_LAMBDA {
    keep_in_register(slot[i] = (pairs.start(k + i) - pairs.start(k) - pairs.first(k + i)) * ldz);
  });

  for (int64_t f = pairs.first(k); f < pairs.fields;) {
    Tile<Rows, Depth, T> sums;
    const auto step = [&](const auto& has_pair) FASTCTR_LAMBDA {
      Vec<T> g[Rows];
      unroll<Rows>([&](int i)
                       FASTCTR_LAMBDA { g[i] = has_pair(i) ? load(dz + (slot[i] + f * ldz)) : Vec<T>{}; });
      unroll<Depth>([&](int r) FASTCTR_LAMBDA {
        const Vec<T> right = load(x + cell(f, r));
        Vec<T> total = load(dx + cell(f, r));
        unroll<Rows>([&](int i) FASTCTR_LAMBDA {
          sums.sum[i][r] += g[i] * right;
          total += g[i] * left.sum[i][r];
        });
        store(dx + cell(f, r), total);
      });
    };
    const int64_t end = std::min(pairs.fields, f + kSumBlock);
    for (; f < std::min(end, pairs.first(k + Rows - 1)); ++f)  // the corner of a triangle
      step([&](int i) FASTCTR_LAMBDA { return f >= pairs.first(k + i); });
    for (; f < end; ++f) step([](int) FASTCTR_LAMBDA { return true; });
    sums.each([&](int i, int r, Vec<T> sum)
                  FASTCTR_LAMBDA { store(du + cell(k + i, r), load(du + cell(k + i, r)) + sum); });
  }
}

// With no depth, one row at a time for Vectors vectors of columns.
template <int Vectors, class T>
void unform_flat(Pairs pairs, Range rows, int64_t stride, const T* u, const T* x, const T* dz, int64_t ldz,
                 T* du, T* dx) {
  constexpr int N = kLanes<T>;
  for (int64_t k = rows.begin; k < rows.end; ++k) {
    Vec<T> left[Vectors];
    unroll<Vectors>([&](int t) FASTCTR_LAMBDA { left[t] = load(u + k * stride + t * N); });
    for (int64_t f = pairs.first(k); f < pairs.fields;) {
      Vec<T> sum[Vectors] = {};
      for (const int64_t end = std::min(pairs.fields, f + kSumBlock); f < end; ++f, dz += ldz) {
        unroll<Vectors>([&](int t) FASTCTR_LAMBDA {
          const int64_t at = f * stride + t * N;
          const Vec<T> g = load(dz + t * N);
          sum[t] += g * load(x + at);
          store(dx + at, load(dx + at) + g * left[t]);
        });
      }
      unroll<Vectors>([&](int t) FASTCTR_LAMBDA {
        store(du + k * stride + t * N, load(du + k * stride + t * N) + sum[t]);
      });
    }
  }
}

}  // namespace

template <class T>
void form_products(const Pairs& pairs, Range rows, const LaneLayout& layout, const T* u, const T* x, T* z,
                   int64_t ldz, int64_t columns, bool add) {
  FASTCTR_ASSERT(columns > 0 && columns <= kStrip<T> && columns % kLanes<T> == 0);
  if (layout.depth == 1 && !add) {
    return with_count<kTiles<T>.vectors>(columns / kLanes<T>, [&]<int Vectors>() {
      form_flat<Vectors>(pairs, rows, layout.row_stride, u, x, z, ldz);
    });
  }
  for (int64_t r = 0; r < layout.depth; r += kSumBlock) {
    const LaneLayout part{std::min(layout.depth - r, kSumBlock), layout.row_stride, layout.depth_stride};
    const int64_t at = r * layout.depth_stride;
    form_deep(pairs, rows, part, u + at, x + at, z, ldz, columns, add || r > 0);
  }
}

template <class T>
void unform_products(const Pairs& pairs, Range rows, const LaneLayout& layout, const T* u, const T* x,
                     const T* dz, int64_t ldz, int64_t columns, T* du, T* dx, Lookahead* ahead) {
  FASTCTR_ASSERT(columns > 0 && columns <= kStrip<T> && columns % kLanes<T> == 0);
  if (layout.depth == 1) {
    return with_count<kTiles<T>.vectors>(columns / kLanes<T>, [&]<int Vectors>() {
      unform_flat<Vectors>(pairs, rows, layout.row_stride, u, x, dz, ldz, du, dx);
    });
  }
  constexpr TileShape kMost = kUnformTile<T>;
  const RowTiles depths(layout.depth, kMost.columns);
  for (int64_t lane = 0; lane < columns; lane += kLanes<T>) {
    depths.for_each([&](int64_t r, int64_t depth) {  // whose part of x and dx stays in L1 from row to row
      const int64_t at = r * layout.depth_stride + lane;
      for (int64_t k = rows.begin; k < rows.end; k += kMost.rows) {
        if (ahead) ahead->advance(pairs.fields - pairs.first(k));
        const T* from = dz + (pairs.start(k) - pairs.start(rows.begin)) * ldz + lane;
        with_count<kMost.rows>(rows.end - k, [&]<int Rows>() {
          with_count<kMost.columns>(depth, [&]<int Depth>() {
            unform_rows<Rows, Depth>(pairs, k, layout, u + at, x + at, from, ldz, du + at, dx + at);
          });
        });
      }
    });
  }
}

template <class T>
void symmetrise(const Pairs pairs, const T* packed, T* square, int64_t ld, T diagonal_factor) {
  const int64_t n = pairs.fields;
  const int64_t skip = pairs.first(0);
  FASTCTR_ASSERT(pairs.shape != Pairs::full && ld >= n + std::max(kLanes<T>, 4));
  for (int64_t i = 0; i < n; ++i) {  // the upper triangle; a row's last vector runs on into the spare columns
    const int64_t length = n - skip - i;
    T* row = square + i * ld + i;
    for (int64_t j = 0; j < length; j += kLanes<T>) store(row + skip + j, load(packed + j));
    *row = skip ? 0 : diagonal_factor * *packed;
    packed += length;
  }
  // Its mirror image, in blocks of 4 x 4. A block on the diagonal keeps its own upper half.
  for (int64_t i = 0; i < n; i += 4) {
    const auto flip = [=](int64_t j, const auto& merge) FASTCTR_LAMBDA {
      Vec<T, 4> block[4];
      unroll<4>([&](int q) FASTCTR_LAMBDA { block[q] = load<4>(square + (i + q) * ld + j); });
      transpose_quads(block);
      unroll<4>([&](int q) FASTCTR_LAMBDA { merge(square + (j + q) * ld + i, block[q], q); });
    };
    flip(i, [](T* cell, Vec<T, 4> v, T q)
                FASTCTR_LAMBDA { store(cell, Vec<T, 4>{0, 1, 2, 3} < q ? v : load<4>(cell)); });
    for (int64_t j = i + 4; j < n; j += 4)
      flip(j, [](T* cell, Vec<T, 4> v, int) FASTCTR_LAMBDA { store(cell, v); });
  }
}

template decltype(symmetrise<float>) symmetrise<float>;
template decltype(symmetrise<double>) symmetrise<double>;
template decltype(form_products<float>) form_products<float>;
template decltype(form_products<double>) form_products<double>;
template decltype(unform_products<float>) unform_products<float>;
template decltype(unform_products<double>) unform_products<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
