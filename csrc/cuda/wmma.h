// The tensor cores, behind the interface of fma.h. Nothing here knows which element of a fragment is which.
#pragma once

#include <mma.h>

#include "cuda/fma.h"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define FASTCTR_SM80 1
#else
#define FASTCTR_SM80 0
#endif

namespace fastctr::gpu {

// T is Half, BFloat, or float for TF32.
template <class T>
struct Wmma {
  using Operand = T;
  using Real = float;
  static constexpr bool kCompiled = FASTCTR_SM80 || std::is_same_v<T, Half>, kTensorCores = true;
  static constexpr bool kTf32 = std::is_same_v<T, float>;
  static constexpr int kStep = kTf32 ? 8 : 16;

#if FASTCTR_SM80
  using Element = std::conditional_t<kTf32, nvcuda::wmma::precision::tf32, T>;
#else
  using Element = T;
#endif
  template <bool RowMajor>
  using Layout = std::conditional_t<RowMajor, nvcuda::wmma::row_major, nvcuda::wmma::col_major>;

  using Sum = nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kFragment, kFragment, kStep, float>;
  template <Depth Order>
  using A = nvcuda::wmma::fragment<nvcuda::wmma::matrix_a, kFragment, kFragment, kStep, Element,
                                   Layout<Order == Depth::inner>>;
  template <Depth Order>
  using B = nvcuda::wmma::fragment<nvcuda::wmma::matrix_b, kFragment, kFragment, kStep, Element,
                                   Layout<Order == Depth::outer>>;

  // The hardware would truncate a float to TF32, which biases every sum toward zero.
  static FASTCTR_DEVICE Operand operand(Real value) {
#if FASTCTR_SM80
    if constexpr (kTf32) value = nvcuda::wmma::__float_to_tf32(value);
#endif
    return narrow<T>(value);
  }

  static FASTCTR_DEVICE void clear(Sum& sum) { nvcuda::wmma::fill_fragment(sum, 0.0f); }

  template <class Fragment>
  static FASTCTR_DEVICE void read(Fragment& fragment, const T* source, int stride) {
    nvcuda::wmma::load_matrix_sync(fragment, source, stride);
  }

  template <class Fragment>
  static FASTCTR_DEVICE void round([[maybe_unused]] Fragment& fragment) {
    if constexpr (kTf32) {
#pragma unroll
      for (int e = 0; e < Fragment::num_elements; ++e) fragment.x[e] = operand(fragment.x[e]);
    }
  }

  template <class FragmentA, class FragmentB>
  static FASTCTR_DEVICE void multiply(Sum& sum, const FragmentA& a, const FragmentB& b) {
    nvcuda::wmma::mma_sync(sum, a, b, sum);
  }

  static FASTCTR_DEVICE void write(Real* target, int stride, const Sum& sum) {
    nvcuda::wmma::store_matrix_sync(target, sum, stride, nvcuda::wmma::mem_row_major);
  }

  static FASTCTR_DEVICE void read_sum(Sum& sum, const Real* source, int stride) {
    nvcuda::wmma::load_matrix_sync(sum, source, stride, nvcuda::wmma::mem_row_major);
  }
};

}  // namespace fastctr::gpu
