// out[b,p] = (x[b,i] W) * x[b,j] for the pairs p = (i < j) in row-major order. W is [in,out].
#pragma once

#include "api/call.h"

namespace fastctr {

struct PairwiseProduct {
  enum Kernel { identity, shared, field, pair };  // there is no W, one for all, one for each i, or for each p

  DType dtype;
  int64_t batch, fields, dim;
  Kernel kernel;
  Input x;             // [B,F,D]
  const void* weight;  // null, [D,D], [F-1,D,D] or [P,D,D]
};

struct PairwiseProductForward : PairwiseProduct {
  Output out;  // [B,P,D]
};

struct PairwiseProductBackward : PairwiseProduct {
  Input grad;         // [B,P,D]
  Output grad_x;      // [B,F,D], optional
  void* grad_weight;  // like weight, optional
};

FASTCTR_DECLARE_CALL(PairwiseProductForward);
FASTCTR_DECLARE_CALL(PairwiseProductBackward);

}  // namespace fastctr
