// out[b] = sum over i < j of x[b,i] * x[b,j]
#pragma once

#include "api/call.h"

namespace fastctr {

struct BiInteraction {
  DType dtype;
  int64_t batch, fields, dim;
  Input x;  // [B,F,D]
};

struct BiInteractionForward : BiInteraction {
  Output out;  // [B,D]
};

struct BiInteractionBackward : BiInteraction {
  Input grad;     // [B,D]
  Output grad_x;  // [B,F,D]
};

FASTCTR_DECLARE_CALL(BiInteractionForward);
FASTCTR_DECLARE_CALL(BiInteractionBackward);

}  // namespace fastctr
