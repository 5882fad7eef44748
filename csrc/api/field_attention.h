// out[b,i,h] = sum over j of softmax_j(scale q[b,i,h] . k[b,j,h]) v[b,j,h]
#pragma once

#include "api/call.h"

namespace fastctr {

struct FieldAttention {
  DType dtype;
  int64_t batch, fields, heads, dim;
  double scale;  // of either sign, or zero
  Input qkv;     // [B,F,3,H,D]
};

struct FieldAttentionForward : FieldAttention {
  Output out;  // [B,F,H,D]
};

struct FieldAttentionBackward : FieldAttention {
  Input grad;       // [B,F,H,D]
  Output grad_qkv;  // [B,F,3,H,D]
};

FASTCTR_DECLARE_CALL(FieldAttentionForward);
FASTCTR_DECLARE_CALL(FieldAttentionBackward);

}  // namespace fastctr
