// out[b,i] = w_in[i] (sum over j of adjacency[b,i,j] w_out[j] h[b,j]). The matrices are [out,in].
#pragma once

#include "api/call.h"

namespace fastctr {

struct GraphPropagate {
  DType dtype;
  int64_t batch, fields, dim;
  Input h;                   // [B,F,D]
  Input adjacency;           // [B,F,F]
  const void *w_out, *w_in;  // [F,D,D]
};

struct GraphPropagateForward : GraphPropagate {
  Output out;  // [B,F,D]
};

// Each gradient is optional.
struct GraphPropagateBackward : GraphPropagate {
  Input grad;                    // [B,F,D]
  Output grad_h;                 // [B,F,D]
  Output grad_adjacency;         // [B,F,F]
  void *grad_w_out, *grad_w_in;  // [F,D,D]
};

FASTCTR_DECLARE_CALL(GraphPropagateForward);
FASTCTR_DECLARE_CALL(GraphPropagateBackward);

}  // namespace fastctr
