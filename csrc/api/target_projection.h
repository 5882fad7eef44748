// out[b,t] = weight [q; k; q - k; q * k] + bias, with q = query[b] and k = keys[b,t]
#pragma once

#include "api/call.h"

namespace fastctr {

struct TargetProjection {
  DType dtype;
  int64_t batch, steps, dim, width;  // B, T, E and H
  Input query;                       // [B,E]
  Input keys;                        // [B,T,E]
  const void* weight;                // [H,4E]
  const void* bias;                  // [H], optional
};

struct TargetProjectionForward : TargetProjection {
  Output out;  // [B,T,H]
};

// Each gradient is optional.
struct TargetProjectionBackward : TargetProjection {
  Input grad;         // [B,T,H]
  Output grad_query;  // [B,E]
  Output grad_keys;   // [B,T,E]
  void* grad_weight;  // [H,4E]
  void* grad_bias;    // [H]
};

FASTCTR_DECLARE_CALL(TargetProjectionForward);
FASTCTR_DECLARE_CALL(TargetProjectionBackward);

}  // namespace fastctr
