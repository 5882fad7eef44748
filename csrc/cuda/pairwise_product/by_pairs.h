// pairwise_product's kernels for a matrix for each pair.
#pragma once

#include "api/pairwise_product.h"

namespace fastctr::gpu {

void run_by_pairs(const PairwiseProductForward& call, Runtime& runtime);
void run_by_pairs(const PairwiseProductBackward& call, Runtime& runtime);

}  // namespace fastctr::gpu
