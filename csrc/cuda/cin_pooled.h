// A CIN layer whose products are summed over D before they meet the weight.
#pragma once

#include "api/cin.h"

namespace fastctr::gpu {

// Either way of running a layer takes the batch in chunks, to keep its scratch near this much for each
// multiprocessor: 51 MB in all on an H100.
inline constexpr int64_t kChunkBytes = 384 << 10;

void pool_first(const CinLayerForward& call, Runtime& runtime);
void pool_first(const CinLayerBackward& call, Runtime& runtime);

}  // namespace fastctr::gpu
