// Stands in for CUDA's header. There are no operators or implicit conversions, as under torch's nvcc flags.
#pragma once

#include <bit>

#include "cuda_runtime.h"

struct __half {
  unsigned short bits;
};

struct alignas(4) __half2 {
  __half x, y;
};

using half = __half;
using half2 = __half2;

inline float __half2float(__half value) { return std::bit_cast<_Float16>(value.bits); }
inline __half __float2half_rn(float value) { return {std::bit_cast<unsigned short>(_Float16(value))}; }
inline __half __float2half(float value) { return __float2half_rn(value); }
inline float2 __half22float2(__half2 pair) { return {__half2float(pair.x), __half2float(pair.y)}; }
inline __half2 __floats2half2_rn(float x, float y) { return {__float2half_rn(x), __float2half_rn(y)}; }
inline __half2 __half2half2(__half value) { return {value, value}; }

// A product of two halves is exact in float, so this rounds once.
inline __half __hmul(__half a, __half b) { return __float2half_rn(__half2float(a) * __half2float(b)); }
inline __half2 __hmul2(__half2 a, __half2 b) { return {__hmul(a.x, b.x), __hmul(a.y, b.y)}; }
