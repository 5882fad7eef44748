// Which units multiply: the tensor cores where the dtype, the caller and the device allow, else FMA.
#pragma once

#include "cuda/common/fma.h"
#include "cuda/common/launch.h"
#include "cuda/common/tensor_cores.h"

namespace fastctr::gpu {

// Calls `body` with the policy for a dtype. `WideRange` is for products whose operands are sums that could
// overflow float16: they take TF32, which has float16's precision and float32's range.
template <bool WideRange = false, class Body>
void with_math(DType dtype, const Runtime& runtime, Body body) {
  if (dtype == DType::f64) return body(Fma<double>{});
  if constexpr (!WideRange) {
    if (dtype == DType::f16) return body(Mma<Half>{});
  }
  if ((dtype == DType::f32 && !runtime.tf32) || !runs_sm80_code()) return body(Fma<float>{});
  if (dtype == DType::bf16) return body(Mma<BFloat>{});
  body(Mma<float>{});
}

// Device: a call's dtype, as a constant where the policy implies it, so that no code is made for the others.
// Not for `WideRange`.
template <class Math>
FASTCTR_DEVICE DType dtype_under(DType dtype) {
  if constexpr (std::is_same_v<Math, Fma<float>>) {
    return dtype == DType::bf16 ? DType::bf16 : DType::f32;
  } else {
    return kDType<typename Math::Operand>;
  }
}

}  // namespace fastctr::gpu
