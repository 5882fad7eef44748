// Stands in for csrc/cuda/common/mma.h, whose inline PTX g++ cannot compile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace fastctr::gpu {

inline constexpr bool kSm80Code = true;  // an instruction that the emulated device lacks is a fault

template <class T>
void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2], SIMT_SITE) {
  constexpr auto kElement = std::is_same_v<T, float>    ? simt::Element::tf32
                            : std::is_same_v<T, __half> ? simt::Element::f16
                                                        : simt::Element::bf16;
  simt::multiply(sums, a, b, kElement, file, line);
}

template <bool Transposed>
void ldmatrix(unsigned (&matrices)[4], const void* row, SIMT_SITE) {
  simt::load_matrices(matrices, row, Transposed, file, line);
}

inline unsigned movmatrix(unsigned matrix, SIMT_SITE) { return simt::transpose(matrix, file, line); }

template <int Bytes>
auto load_if(bool wanted, const void* source) {
  if constexpr (Bytes == 8) {
    const auto words = wanted ? *static_cast<const uint64_t*>(source) : 0;
    return uint2{static_cast<unsigned>(words), static_cast<unsigned>(words >> 32)};
  } else {
    return wanted ? *static_cast<const std::conditional_t<Bytes == 4, unsigned, uint16_t>*>(source) : 0u;
  }
}

inline float round_to_tf32(float value) {
  return value != value ? value : __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu);
}

inline float fast_exp2(float value) { return value < -126 ? 0 : exp2f(value); }
inline float fast_reciprocal(float value) { return 1 / value; }

}  // namespace fastctr::gpu
