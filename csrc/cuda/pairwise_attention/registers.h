// pairwise_attention's kernels for the usual shapes. Each gives false, having done nothing, for any other.
#pragma once

#include "api/pairwise_attention.h"

namespace fastctr::gpu::attention {

bool try_in_registers(const PairwiseAttentionForward& call, Runtime& runtime);
bool try_in_registers(const PairwiseAttentionBackward& call, Runtime& runtime);

}  // namespace fastctr::gpu::attention
