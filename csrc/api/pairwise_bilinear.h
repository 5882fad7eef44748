// out[b,p] = x[b,i]^T W[p] x[b,j] for the pairs i < j in row-major order
#pragma once

#include "api/call.h"

namespace fastctr {

struct PairwiseBilinear {
  enum Kernel { scalar, diagonal, full };  // W[p] is a number, a diagonal or a matrix

  DType dtype;
  int64_t batch, fields, dim;
  Kernel kernel;
  Input x;             // [B,F,D]
  const void* weight;  // [P], [P,D] or [P,D,D]
};

struct PairwiseBilinearForward : PairwiseBilinear {
  Output out;  // [B,P]
};

struct PairwiseBilinearBackward : PairwiseBilinear {
  Input grad;         // [B,P]
  Output grad_x;      // [B,F,D], optional
  void* grad_weight;  // like weight, optional
};

FASTCTR_DECLARE_CALL(PairwiseBilinearForward);
FASTCTR_DECLARE_CALL(PairwiseBilinearBackward);

}  // namespace fastctr
