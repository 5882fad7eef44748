// L times y <- x (y . weights[l]) + biases[l] + y, from y = x.
//
// y is always c x + (the biases so far), with one number c for each sample. From c = 1, layer l makes it
//   c (1 + x . weights[l]) + offset[l],    offset[l] = (sum of biases[m] for m < l) . weights[l]
// so one pass over x serves all the layers.
#pragma once

#include "api/call.h"

namespace fastctr {

struct Cross {
  DType dtype;
  int64_t batch, features, layers;  // B, N, L
  Input x;                          // [B,N]
  const void *weights, *biases;     // [L,N]
};

struct CrossForward : Cross {
  Output out;  // [B,N]
};

struct CrossBackward : Cross {
  Input grad;                        // [B,N]
  Output grad_x;                     // [B,N], optional
  void *grad_weights, *grad_biases;  // [L,N], each optional
};

FASTCTR_DECLARE_CALL(CrossForward);
FASTCTR_DECLARE_CALL(CrossBackward);

}  // namespace fastctr
