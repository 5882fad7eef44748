// out[b,p] = <x[b,i], x[b,j]> for the pairs i < j, or i <= j with `diagonal`, in row-major order
#pragma once

#include "api/call.h"

namespace fastctr {

struct PairwiseInner {
  DType dtype;
  int64_t batch, fields, dim;
  bool diagonal;
  Input x;  // [B,F,D]
};

struct PairwiseInnerForward : PairwiseInner {
  Output out;  // [B,P]
};

struct PairwiseInnerBackward : PairwiseInner {
  Input grad;     // [B,P]
  Output grad_x;  // [B,F,D]
};

FASTCTR_DECLARE_CALL(PairwiseInnerForward);
FASTCTR_DECLARE_CALL(PairwiseInnerBackward);

}  // namespace fastctr
