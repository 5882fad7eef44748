// A softmax down the columns of a matrix, and its gradient. No sum runs across lanes. The rows have room for
// whole vectors, and go by in strips of a few.
#pragma once

#include "cpu/common/exp.h"
#include "cpu/common/tile.h"

namespace fastctr::cpu::FASTCTR_ISA {

// fn<N>(first column) for strips of N vectors.
template <class T, class Fn>
FASTCTR_INLINE void for_softmax_strips(int64_t columns, const Fn& fn) {
  constexpr int kWidest = std::is_same_v<T, float> ? kExponentials : 1;
  RowTiles(ceil_div(columns, kLanes<T>), kWidest).for_each([&](int64_t first, int64_t width) FASTCTR_LAMBDA {
    with_count<kWidest>(width, [&]<int N>() FASTCTR_LAMBDA { fn.template operator()<N>(first * kLanes<T>); });
  });
}

// Adds to each of `totals` its vector of a strip's terms, which fill(terms, offset of the row) gives.
template <int N, class T, class Fill>
FASTCTR_INLINE void sum_down(Vec<T> (&totals)[N], int64_t ld, int64_t rows, const Fill& fill) {
  for (int64_t first = 0; first < rows; first += kSumRun) {
    Vec<T> run[N] = {}, terms[N] = {};
    for (int64_t at = first * ld, end = std::min(rows, first + kSumRun) * ld; at < end; at += ld) {
      fill(terms, at);
      unroll<N>([&](int i) FASTCTR_LAMBDA { run[i] += terms[i]; });
    }
    unroll<N>([&](int i) FASTCTR_LAMBDA { totals[i] += run[i]; });
  }
}

// Replaces each column of scores s with softmax(scale s).
template <class T>
void softmax_down(T* scores, int64_t ld, int64_t rows, int64_t columns, T scale) {
  constexpr int L = kLanes<T>;
  for_softmax_strips<T>(columns, [=]<int N>(int64_t first) FASTCTR_LAMBDA {
    T* strip = scores + first;
    Vec<T> largest[N], totals[N] = {};
    unroll<N>([&](int i) FASTCTR_LAMBDA { largest[i] = scale * load(strip + i * L); });
    // The scaled scores are stored, since one that was fused into the subtraction could exceed the largest.
    for (T* row = strip; row < strip + rows * ld; row += ld) {
      unroll<N>([&](int i) FASTCTR_LAMBDA {
        const Vec<T> scaled = scale * load(row + i * L);
        store(row + i * L, scaled);
        largest[i] = scaled > largest[i] ? scaled : largest[i];
      });
    }
    sum_down<N, T>(totals, ld, rows, [&](Vec<T>(&powers)[N], int64_t at) FASTCTR_LAMBDA {
      unroll<N>([&](int i) FASTCTR_LAMBDA { powers[i] = load(strip + at + i * L) - largest[i]; });
      exp_nonpositive(powers);
      unroll<N>([&](int i) FASTCTR_LAMBDA { store(strip + at + i * L, powers[i]); });
    });
    unroll<N>([&](int i) FASTCTR_LAMBDA { totals[i] = 1 / totals[i]; });
    for (T* row = strip; row < strip + rows * ld; row += ld)
      unroll<N>([&](int i) FASTCTR_LAMBDA { store(row + i * L, totals[i] * load(row + i * L)); });
  });
}

// Replaces the gradient of those weights with the gradient of the scores.
template <class T>
void softmax_gradient_down(T* grad, const T* weights, int64_t ld, int64_t rows, int64_t columns, T scale) {
  constexpr int L = kLanes<T>;
  for_softmax_strips<T>(columns, [=]<int N>(int64_t first) FASTCTR_LAMBDA {
    T* g = grad + first;
    const T* w = weights + first;
    Vec<T> means[N] = {};
    sum_down<N, T>(means, ld, rows, [&](Vec<T>(&terms)[N], int64_t at) FASTCTR_LAMBDA {
      unroll<N>([&](int i) FASTCTR_LAMBDA { terms[i] = load(w + at + i * L) * load(g + at + i * L); });
    });
    for (int64_t at = 0; at < rows * ld; at += ld) {
      unroll<N>([&](int i) FASTCTR_LAMBDA {
        store(g + at + i * L, scale * load(w + at + i * L) * (load(g + at + i * L) - means[i]));
      });
    }
  });
}

}  // namespace fastctr::cpu::FASTCTR_ISA
