// field_attention's kernels for the usual shapes. Each gives false, having done nothing, for any other.
#pragma once

#include "api/field_attention.h"

namespace fastctr::gpu::self_attention {

// The matrices of one head, each [F,D]. The first three lie in this order in `qkv`.
enum Matrix { kQueries, kKeys, kValues, kGrad };

bool try_in_registers(const FieldAttentionForward& call, Runtime& runtime);
bool try_in_registers(const FieldAttentionBackward& call, Runtime& runtime);

}  // namespace fastctr::gpu::self_attention
