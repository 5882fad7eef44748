// pairwise_bilinear's kernels for a full weight and the usual shapes. Each gives false, having done nothing,
// for any other.
#pragma once

#include "api/pairwise_bilinear.h"

namespace fastctr::gpu {

bool try_resident(const PairwiseBilinearForward& call, Runtime& runtime);
bool try_resident_grad_x(const PairwiseBilinearBackward& call, Runtime& runtime);
bool try_resident_grad_weight(const PairwiseBilinearBackward& call, Runtime& runtime);

}  // namespace fastctr::gpu
