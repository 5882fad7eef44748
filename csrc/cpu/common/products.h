// Products of two sets of rows, with independent columns (samples, as a rule) in the lanes:
//
//   z[(k,f)] = sum over r < depth of u[k,r] * x[f,r]
//
// Each element here is some vectors of columns. No lane is wasted on a small D or a ragged triangle, and no
// sum runs across lanes.
#pragma once

#include "cpu/common/gemm.h"

namespace fastctr::cpu::FASTCTR_ISA {

// The first `length` elements of up to a vector of samples, as that many vectors, and back. Lanes past the
// last sample are zeros.
template <class T>
void to_lanes(T* vectors, Source source, Range batch, int64_t length) {
  FASTCTR_ASSERT(batch.size() <= kLanes<T>);
  if (batch.size() < kLanes<T>) std::fill_n(vectors, length * kLanes<T>, T{});
  transpose({vectors, kLanes<T>}, source.at(batch.begin), batch.size(), length);
}

template <class T>
void from_lanes(Target target, const T* vectors, Range batch, int64_t length) {
  transpose(target.at(batch.begin), {vectors, kLanes<T>}, length, batch.size());
}

// The pairs (k,f) in row-major order: all of them, or a triangle.
struct Pairs {
  enum Shape { full, upper, strictly_upper };

  int64_t rows, fields;
  Shape shape;

  // Row k's first field, and the number of pairs before it.
  int64_t first(int64_t k) const { return shape == full ? 0 : k + (shape == strictly_upper); }
  int64_t start(int64_t k) const { return k * fields - k * (first(0) + first(k - 1)) / 2; }
  int64_t count() const { return start(rows); }
  Range terms(Range k) const { return {start(k.begin), start(k.end)}; }

  // The rows from `k` that have at most `limit` pairs together, and at least one row.
  Range slab(int64_t k, int64_t end, int64_t limit) const {
    int64_t next = k + 1;
    while (next < end && start(next + 1) - start(k) <= limit) ++next;
    return {k, next};
  }

  // The rows of one of `groups` runs with about as many pairs each.
  Range share_rows(int64_t groups, int64_t group) const {
    const Range wanted = share(count(), groups, group);
    Range k{0, 0};
    while (start(k.begin) < wanted.begin) ++k.begin;
    while (start(k.end) < wanted.end) ++k.end;
    return k;
  }
};

// Element (row, r) of u, x or one of their gradients is at row * row_stride + r * depth_stride.
struct LaneLayout {
  int64_t depth, row_stride, depth_stride;
};

// Writes z for the pairs of `rows`, the first of them at z[0], or adds to it. `columns` is whole vectors, up
// to a strip.
template <class T>
void form_products(const Pairs& pairs, Range rows, const LaneLayout& layout, const T* u, const T* x, T* z,
                   int64_t ldz, int64_t columns, bool add = false);

// Adds to du and dx what the gradient dz of those products gives them. Where u is x, du may be dx.
template <class T>
void unform_products(const Pairs& pairs, Range rows, const LaneLayout& layout, const T* u, const T* x,
                     const T* dz, int64_t ldz, int64_t columns, T* du, T* dx, Lookahead* ahead = nullptr);

// A packed triangle as a symmetric square, with rows `ld` apart. `ld` leaves a vector and at least four
// columns to spare, there are four rows to spare, and a vector past the end of `packed` can be read.
template <class T>
void symmetrise(Pairs pairs, const T* packed, T* square, int64_t ld, T diagonal_factor);

}  // namespace fastctr::cpu::FASTCTR_ISA
