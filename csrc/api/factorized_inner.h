// out[b,h] = sum over d of (sum over f of theta[h,f] x[b,f,d])^2
#pragma once

#include "api/blas.h"

namespace fastctr {

struct FactorizedInner {
  DType dtype;
  int64_t batch, fields, dim, width;  // B, F, D, H
  Input x;                            // [B,F,D]
  const void* theta;                  // [H,F]
  const Blas* blas;
};

struct FactorizedInnerForward : FactorizedInner {
  Output out;  // [B,H]
};

struct FactorizedInnerBackward : FactorizedInner {
  Input grad;        // [B,H]
  Output grad_x;     // [B,F,D], optional
  void* grad_theta;  // [H,F], optional
};

FASTCTR_DECLARE_CALL(FactorizedInnerForward);
FASTCTR_DECLARE_CALL(FactorizedInnerBackward);

}  // namespace fastctr
