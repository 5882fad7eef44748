// What follows each Linear of an MLP in training, over x [B,N]:
//
//   y   = (x - mean) / sqrt(variance + eps) * weight + bias     by the batch's own statistics; or y = x
//   out = relu(y) * kept / (1 - rate)
//
// Element (b,n) is kept if mix(mix(seed + b) + n) >= rate * 2^32, in 32-bit arithmetic. So the backward forms
// the mask again, and nothing of the size of x is saved. fastctr/reference/norm_relu_dropout.py has `mix`.
// Only the CPU has this, in float32 and float64.
#pragma once

#include "api/call.h"

namespace fastctr {

struct NormReluDropout {
  DType dtype;
  int64_t batch, width;       // B, N
  Input x;                    // [B,N]
  const void *weight, *bias;  // [N], or both null for no normalisation
  double eps, rate;           // the rate is below 1
  uint32_t seed;
};

struct NormReluDropoutForward : NormReluDropout {
  Output out;        // [B,N]
  void* statistics;  // [2,N]: the mean and the biased variance, with normalisation
};

struct NormReluDropoutBackward : NormReluDropout {
  Input grad;  // [B,N]
  const void* statistics;
  Output grad_x;
  void *grad_weight, *grad_bias;  // with normalisation
};

FASTCTR_DECLARE_CALL(NormReluDropoutForward);
FASTCTR_DECLARE_CALL(NormReluDropoutBackward);

}  // namespace fastctr
