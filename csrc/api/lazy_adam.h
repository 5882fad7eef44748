// One step of Adam on some rows of a table, in place. With g the sum of the gradients listed for a row:
//
//   mean += (1 - beta1) (g - mean);  square += (1 - beta2) (g^2 - square)
//   table -= step_size mean / (sqrt(square) root_scale + eps)
//
// A bad row changes nothing: the CPU's kernel throws std::out_of_range, and CUDA's trips a device assertion.
#pragma once

#include <cmath>

#include "api/call.h"

namespace fastctr {

struct LazyAdam {
  DType dtype;
  int64_t table_rows, width, count;  // V, W, N
  Output table;                      // [V,W]
  Output mean, square;               // [V,W], in float32 where `dtype` has 16 bits
  const int64_t* rows;               // [N], repeats allowed; for CUDA sorted, and for the CPU in any order
  const int64_t* order;              // [N], for CUDA: the row of `grad` for each of `rows`
  Input grad;                        // [N,W]
  const float* step;                 // the number of this step, from 1, on the device
  double lr, beta1, beta2, eps;

  // For the moments' start from zero.
  struct Correction {
    double step_size, root_scale;
  };
  FASTCTR_HOST_DEVICE Correction correction() const {
    const double steps = *step;
    return {lr / (1 - std::pow(beta1, steps)), 1 / std::sqrt(1 - std::pow(beta2, steps))};
  }
};

FASTCTR_DECLARE_CALL(LazyAdam);

}  // namespace fastctr
