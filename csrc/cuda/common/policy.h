// Which units multiply: the tensor cores where the dtype, the caller and the device allow, else FMA.
#pragma once

#include "cuda/common/fma.h"
#include "cuda/common/launch.h"
#include "cuda/common/tensor_cores.h"

namespace fastctr::gpu {

// Calls `body` with the FMA policy for a dtype.
template <class Body>
void with_fma(DType dtype, Body body) {
  dtype == DType::f64 ? body(Fma<double>{}) : body(Fma<float>{});
}

// Calls `body` with the fastest policy for a dtype.
template <class Body>
void with_math(DType dtype, const Runtime& runtime, Body body) {
  if (dtype == DType::f16) return body(Mma<Half>{});
  if (dtype == DType::bf16 && runs_sm80_code()) return body(Mma<BFloat>{});
  if (dtype == DType::f32 && runtime.tf32 && runs_sm80_code()) return body(Mma<float>{});
  with_fma(dtype, body);
}

// Gives what `body` does with the Tag of a dtype, or false if that does not go to the tensor cores.
template <class Body>
bool with_tensor_cores(DType dtype, const Runtime& runtime, Body body) {
  bool done = false;
  with_math(dtype, runtime, [&]<class Math>(Math) {
    if constexpr (Math::kTensorCores) done = body(Tag<typename Math::Operand>{});
  });
  return done;
}

// The same for kernels that hold the whole of an axis, of up to 64. `body` also gets its tiles of 16.
// TF32 takes twice the registers, and so may have to stop at 48.
template <int MostTf32Tiles = 4, class Body>
bool with_tiles(DType dtype, int64_t size, const Runtime& runtime, Body body) {
  return with_tensor_cores(dtype, runtime, [&]<class T>(Tag<T> type) {
    switch (ceil_div(size, kFragment)) {
      case 1:
        return body(type, Constant<1>{});
      case 2:
        return body(type, Constant<2>{});
      case 3:
        return body(type, Constant<3>{});
      case 4:
        if constexpr (sizeof(T) == 2 || MostTf32Tiles == 4) {
          return body(type, Constant<4>{});
        } else {
          return false;
        }
      default:
        return false;
    }
  });
}

// Device: a call's dtype, as a constant where the policy implies it, so that no code is made for the others.
template <class Math>
FASTCTR_DEVICE DType dtype_under(DType dtype) {
  if constexpr (std::is_same_v<Math, Fma<float>>) {
    return dtype == DType::bf16 ? DType::bf16 : DType::f32;
  } else {
    return kDType<typename Math::Operand>;
  }
}

}  // namespace fastctr::gpu
