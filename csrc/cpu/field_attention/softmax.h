// A softmax down the columns of a matrix, and its gradient. No sum runs across lanes. The rows have room for
// whole vectors.
#pragma once

#include "cpu/common/exp.h"

namespace fastctr::cpu::FASTCTR_ISA {

// Replaces each column of scores s with softmax(scale s).
template <class T>
void softmax_down(T* scores, int64_t ld, int64_t rows, int64_t columns, T scale) {
  for (T* column = scores; column < scores + columns; column += kLanes<T>) {
    // The scaled scores are stored, since one that was fused into the subtraction could exceed the largest.
    Vec<T> largest = scale * load(column);
    for (int64_t j = 0; j < rows; ++j) {
      const Vec<T> scaled = scale * load(column + j * ld);
      store(column + j * ld, scaled);
      largest = scaled > largest ? scaled : largest;
    }
    const Vec<T> total = sum_in_runs<Vec<T>>(rows, [=](int64_t j) FASTCTR_LAMBDA {
      const Vec<T> power = exp_nonpositive(load(column + j * ld) - largest);
      store(column + j * ld, power);
      return power;
    });
    const Vec<T> inverse = 1 / total;
    for (int64_t j = 0; j < rows; ++j) store(column + j * ld, inverse * load(column + j * ld));
  }
}

// Replaces the gradient of those weights with the gradient of the scores.
template <class T>
void softmax_gradient_down(T* grad, const T* weights, int64_t ld, int64_t rows, int64_t columns, T scale) {
  for (int64_t i = 0; i < columns; i += kLanes<T>) {
    const Vec<T> mean = sum_in_runs<Vec<T>>(
        rows, [=](int64_t j) FASTCTR_LAMBDA { return load(weights + j * ld + i) * load(grad + j * ld + i); });
    for (int64_t at = i; at < rows * ld; at += ld)
      store(grad + at, scale * load(weights + at) * (load(grad + at) - mean));
  }
}

}  // namespace fastctr::cpu::FASTCTR_ISA
