// One step of Adam on some rows of a table, in place. With g the sum of the gradients listed for a row:
//
//   mean += (1 - beta1) (g - mean);  square += (1 - beta2) (g^2 - square)
//   table -= step_size mean / (sqrt(square) root_scale + eps)
//
// Only the CPU has this kernel. It throws std::out_of_range for a bad row, before it changes anything.
#pragma once

#include "api/call.h"

namespace fastctr {

struct LazyAdam {
  DType dtype;
  int64_t table_rows, width, count;  // V, W, N
  Output table;                      // [V,W]
  Output mean, square;               // [V,W], in float32 where `dtype` has 16 bits
  const int64_t* rows;               // [N], in any order, repeats allowed
  Input grad;                        // [N,W]
  double step_size, beta1, beta2, root_scale, eps;
};

FASTCTR_DECLARE_CALL(LazyAdam);

}  // namespace fastctr
