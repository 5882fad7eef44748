// The tensor cores' instructions, and the load and the functions that feed them: the only inline PTX. The
// emulator has a stand-in for this file.
//
// Lane 4g + t holds, of an 8 x 8 matrix of 16 bits, the word t of row g; of 8 x 4 floats, likewise. Every
// lane of the warp must take part.
#pragma once

#include "cuda/common/numeric.h"

namespace fastctr::gpu {

// Whether the code being compiled has bfloat16 and TF32 products.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
inline constexpr bool kSm80Code = true;
#else
inline constexpr bool kSm80Code = false;
#endif

#define FASTCTR_MMA(shape, type)                                            \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums += A B^T, where A has 16 rows and B has 8, each of 32 bytes. T is Half, BFloat, or float for TF32.
//
// `a` is the top and the bottom of A's first 16 bytes, then those of its last, and `b` is B's two halves. A
// lane has the sums of rows g and g + 8, at columns 2t and 2t + 1.
template <class T>
FASTCTR_DEVICE void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  if constexpr (std::is_same_v<T, float>) {
    FASTCTR_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, BFloat>) {
    FASTCTR_MMA("m16n8k16", "bf16");
  } else if constexpr (kSm80Code) {
    FASTCTR_MMA("m16n8k16", "f16");
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
  }
}

#undef FASTCTR_MMA

// Reads four 8 x 8 matrices of 16 bits from shared memory. Lane 8m + r gives row r of matrix m, aligned to 16
// bytes.
template <bool Transposed>
FASTCTR_DEVICE void ldmatrix(unsigned (&matrices)[4], const void* row) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(row));
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  }
}

// The transpose of an 8 x 8 matrix of 16 bits.
FASTCTR_DEVICE unsigned movmatrix(unsigned matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// `Bytes` of global memory that the kernel never writes, or else zeros. Given a plain conditional load, nvcc
// moves all the arithmetic of its address under the condition, and so repeats it for each of a batch of
// loads.
template <int Bytes>
FASTCTR_DEVICE WordsOf<Bytes> load_if(bool wanted, const void* source) {
  WordsOf<Bytes> words{};
  if constexpr (Bytes == 8) {
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.v2.b32 {%0,%1}, [%3]; }"
        : "+r"(words.x), "+r"(words.y)
        : "r"(int{wanted}), "l"(source));
  } else if constexpr (Bytes == 4) {
    asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.b32 %0, [%2]; }"
        : "+r"(words)
        : "r"(int{wanted}), "l"(source));
  } else {
    asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.u16 %0, [%2]; }"
        : "+r"(words)
        : "r"(int{wanted}), "l"(source));
  }
  return words;
}

// To nearest. The tensor cores would truncate a float, which biases every sum toward zero.
FASTCTR_DEVICE float round_to_tf32(float value) {
  unsigned bits = __float_as_uint(value);
  if constexpr (kSm80Code) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// These two take one instruction each, are right to about 2^-22, and flush subnormal numbers to zero.
FASTCTR_DEVICE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FASTCTR_DEVICE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace fastctr::gpu
