// out[b,h] = s^T W[h] s, with s = sum over f of x[b,f]
//
// Only the sum has a kernel of its own. The rest is a CIN layer (api/cin.h) over s seen as [B,D,1]:
// symmetric, pooled, with D fields of size 1.
#pragma once

#include "api/call.h"

namespace fastctr {

struct FieldSum {
  DType dtype;
  int64_t batch, fields, dim;
  Input x;     // [B,F,D]
  Output sum;  // [B,D]
};

FASTCTR_DECLARE_CALL(FieldSum);

}  // namespace fastctr
