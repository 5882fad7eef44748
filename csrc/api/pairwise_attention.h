// Over the pairs p = (i < j) in row-major order, with v[p] = x[b,i] * x[b,j]:
//
//   attention[b,p] = softmax over p of projection . relu(weight v[p] + bias)
//   out[b]         = sum over p of scale[b,p] attention[b,p] v[p]
//
// The backward gets `attention` back and recomputes the rest.
#pragma once

#include "api/call.h"

namespace fastctr {

struct PairwiseAttention {
  DType dtype;
  int64_t batch, fields, dim, width;  // B, F, D, A
  Input x;                            // [B,F,D]
  const void* weight;                 // [A,D]
  const void *bias, *projection;      // [A]
  Input scale;                        // [B,P], optional
};

struct PairwiseAttentionForward : PairwiseAttention {
  Output out;        // [B,D]
  Output attention;  // [B,P]
};

// Each outgoing gradient is optional.
struct PairwiseAttentionBackward : PairwiseAttention {
  Input attention;                    // [B,P]
  Input grad;                         // [B,D]
  Input grad_attention;               // [B,P], optional
  Output grad_x;                      // [B,F,D]
  void* grad_weight;                  // [A,D]
  void *grad_bias, *grad_projection;  // [A]
  Output grad_scale;                  // [B,P]
};

FASTCTR_DECLARE_CALL(PairwiseAttentionForward);
FASTCTR_DECLARE_CALL(PairwiseAttentionBackward);

}  // namespace fastctr
