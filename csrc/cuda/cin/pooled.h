// A CIN layer whose products are summed over D before they meet the weight.
#pragma once

#include "api/cin.h"

namespace fastctr::gpu {

// Either way of running a layer takes the batch in chunks. This much of a chunk goes to each multiprocessor
// here, and to each of its two blocks in cin.cu.
inline constexpr int64_t kChunkBytes = 384 << 10;

void pool_first(const CinLayerForward& call, Runtime& runtime);
void pool_first(const CinLayerBackward& call, Runtime& runtime);

}  // namespace fastctr::gpu
