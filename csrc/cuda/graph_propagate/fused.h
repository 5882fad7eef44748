// graph_propagate's kernels for the usual shapes. Each gives false, having done nothing, for any other.
#pragma once

#include "api/graph_propagate.h"

namespace fastctr::gpu {

bool try_fused(const GraphPropagateForward& call, Runtime& runtime);

// All of the backward but the weights' gradients. It writes what those need, where that is not null.
bool try_fused(const GraphPropagateBackward& call, Output heard, Output d_sent, Runtime& runtime);

}  // namespace fastctr::gpu
