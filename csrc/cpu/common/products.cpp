#include "cpu/common/products.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

template <class T>
void form_flat(Pairs pairs, Range rows, int64_t stride, const T* u, const T* x, T* z, int64_t ldz) {
  constexpr int N = kLanes<T>;
  for (int64_t k = rows.begin; k < rows.end; ++k) {
    const Vec<T> left = load(u + k * stride), right = load(u + k * stride + N);
    for (int64_t f = pairs.first(k); f < pairs.fields; ++f, z += ldz) {
      store(z, left * load(x + f * stride));
      store(z + N, right * load(x + f * stride + N));
    }
  }
}

// Tiles of 3 rows by 4 fields, a vector at a time. Past an edge a tile repeats its last row or field, and
// stores only the pairs that exist.
template <class T>
void form_deep(Pairs pairs, Range rows, LaneLayout layout, const T* u, const T* x, T* z, int64_t ldz,
               bool add) {
  const int64_t origin = pairs.start(rows.begin), end = layout.depth * layout.depth_stride;
  for (int64_t k = rows.begin; k < rows.end; k += 3) {
    const T* left[3];
    int64_t first[3], slot[3];  // a row's first field, and where its field 0 would go
    unroll<3>([&](int i) FASTCTR_LAMBDA {
      const int64_t row = std::min(k + i, rows.end - 1);
      left[i] = u + row * layout.row_stride;
      first[i] = row == k + i ? pairs.first(row) : pairs.fields;
      slot[i] = pairs.start(row) - origin - pairs.first(row);
    });
    for (int64_t f = first[0]; f < pairs.fields; f += 4) {
      const T* right[4];
      unroll<4>([&](int j)
                    FASTCTR_LAMBDA { right[j] = x + std::min(f + j, pairs.fields - 1) * layout.row_stride; });
      const bool inside = !add && f >= first[2] && f + 4 <= pairs.fields;
      for (int64_t lane = 0; lane < kPanel<T>; lane += kLanes<T>) {
        Vec<T> sum[12] = {};
        for (int64_t r = lane; r < end; r += layout.depth_stride) {
          Vec<T> a[3];
          unroll<3>([&](int i) FASTCTR_LAMBDA { a[i] = load(left[i] + r); });
          unroll<4>([&](int j) FASTCTR_LAMBDA {
            const Vec<T> b = load(right[j] + r);
            unroll<3>([&](int i) FASTCTR_LAMBDA { sum[i * 4 + j] += a[i] * b; });
          });
        }
        const auto cell = [&](int t) FASTCTR_LAMBDA { return z + (slot[t / 4] + f + t % 4) * ldz + lane; };
        if (inside) {
          unroll<12>([&](int t) FASTCTR_LAMBDA { store(cell(t), sum[t]); });
          continue;
        }
        unroll<12>([&](int t) FASTCTR_LAMBDA {
          if (f + t % 4 < first[t / 4] || f + t % 4 >= pairs.fields) return;
          store(cell(t), add ? sum[t] + load(cell(t)) : sum[t]);
        });
      }
    }
  }
}

// Depth values of r, whose part of x and dx stays in L1 from row to row.
template <int Depth, class T>
void unform(Pairs pairs, Range rows, LaneLayout layout, const T* u, const T* x, const T* dz, T* du, T* dx) {
  constexpr int N = kLanes<T>, kCells = 2 * Depth;
  const auto cell = [&](int64_t row, int t) FASTCTR_LAMBDA {
    return row * layout.row_stride + t / 2 * layout.depth_stride + t % 2 * N;
  };
  for (int64_t k = rows.begin; k < rows.end; ++k) {
    Vec<T> left[kCells];
    unroll<kCells>([&](int t) FASTCTR_LAMBDA { left[t] = load(u + cell(k, t)); });
    for (int64_t f = pairs.first(k); f < pairs.fields;) {
      Vec<T> sum[kCells] = {};
      for (const int64_t end = std::min(pairs.fields, f + kSumBlock); f < end; ++f, dz += 2 * N) {
        const Vec<T> g[2] = {load(dz), load(dz + N)};
        unroll<kCells>([&](int t) FASTCTR_LAMBDA {
          sum[t] += g[t % 2] * load(x + cell(f, t));
          store(dx + cell(f, t), load(dx + cell(f, t)) + g[t % 2] * left[t]);
        });
      }
      unroll<kCells>([&](int t) FASTCTR_LAMBDA { store(du + cell(k, t), load(du + cell(k, t)) + sum[t]); });
    }
  }
}

}  // namespace

template <class T>
void form_products(const Pairs& pairs, Range rows, const LaneLayout& layout, const T* u, const T* x, T* z,
                   int64_t ldz) {
  if (layout.depth == 1) return form_flat(pairs, rows, layout.row_stride, u, x, z, ldz);
  for (int64_t r = 0; r < layout.depth; r += kSumBlock) {
    const LaneLayout part{std::min(layout.depth - r, kSumBlock), layout.row_stride, layout.depth_stride};
    form_deep(pairs, rows, part, u + r * layout.depth_stride, x + r * layout.depth_stride, z, ldz, r > 0);
  }
}

template <class T>
void unform_products(const Pairs& pairs, Range rows, const LaneLayout& layout, const T* u, const T* x,
                     const T* dz, T* du, T* dx) {
  for (int64_t r = 0; r < layout.depth; r += 2) {
    const int64_t at = r * layout.depth_stride;
    with_count<2>(layout.depth - r, [&]<int Depth>() {
      unform<Depth>(pairs, rows, layout, u + at, x + at, dz, du + at, dx + at);
    });
  }
}

template <class T>
void symmetrise(const Pairs pairs, const T* packed, T* square, int64_t ld, T diagonal_factor) {
  const int64_t n = pairs.fields;
  const int64_t skip = pairs.first(0);
  for (int64_t i = 0; i < n; packed += n - skip - i++) {
    T* row = square + i * ld + i;
    for (int64_t j = 0; j < n - skip - i; j += kLanes<T>) store(row + skip + j, load(packed + j));
    *row = skip ? 0 : diagonal_factor * *packed;
  }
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
