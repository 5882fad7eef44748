// factorized_inner's routes for the usual shapes. Each gives false, having done nothing, for any other.
#pragma once

#include "api/factorized_inner.h"

namespace fastctr::gpu {

bool try_in_registers(const FactorizedInnerForward& call, Runtime& runtime);
bool try_in_registers(const FactorizedInnerBackward& call, Runtime& runtime);

bool try_blas(const FactorizedInnerForward& call, Runtime& runtime);
bool try_blas(const FactorizedInnerBackward& call, Runtime& runtime);

}  // namespace fastctr::gpu
