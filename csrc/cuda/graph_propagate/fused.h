// graph_propagate's kernels for the usual shapes. One that starts with `try` gives false, having done
// nothing, for any other.
#pragma once

#include "api/graph_propagate.h"

namespace fastctr::gpu {

bool try_fused(const GraphPropagateForward& call, Runtime& runtime);

// All of the backward but the weights' gradients. It writes what those need, where that is not null.
bool try_fused(const GraphPropagateBackward& call, Output heard, Output d_sent, Runtime& runtime);

// For one weight or two: parts[share][weight][f] = the sum of left[b,f] right[b,f]^T over a share of the
// samples.
struct Correlations {
  struct Factors {
    Input left, right;  // [B,F,D]
  };

  DType dtype;
  int64_t batch;
  int fields, dim, count, shares;
  Factors first, second;
  float* parts;
  bool add;  // to the parts
};

bool can_correlate(const Correlations& call, const Runtime& runtime);
void correlate(const Correlations& call, Runtime& runtime);

}  // namespace fastctr::gpu
