// Where a pair of fields lies in a [B,P] tensor.
#pragma once

#include "cuda/common/product.h"

namespace fastctr::gpu {

// The pairs (i, j) with j >= i + gap, in row-major order.
struct Triangle {
  int64_t fields;
  int gap;

  // Pair (i, j) is at origin(i) + j.
  FASTCTR_DEVICE int64_t origin(int64_t i) const { return i * (fields - gap) - i * (i + 1) / 2 - gap; }
  // origin(i + 1) - origin(i)
  FASTCTR_DEVICE int64_t advance(int64_t i) const { return fields - gap - i - 1; }

  // How many of `rows` make a pair with column j.
  FASTCTR_DEVICE int rows_above(Span rows, int64_t j) const {
    return j < fields ? at_most(rows.count, j - gap + 1 - rows.first) : 0;
  }
};

}  // namespace fastctr::gpu
