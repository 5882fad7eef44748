// Stands in for CUDA's header: 16x16x16 in float16 and bfloat16 and 16x16x8 in TF32, summed in float32.
//
// Which element of a fragment is which entry of the matrix is unspecified in CUDA, and scrambled here.
#pragma once

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

namespace precision {
struct tf32;
}

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static constexpr bool kSums = std::is_same_v<Use, accumulator>, kTf32 = std::is_same_v<T, precision::tf32>;
  static_assert(M == 16 && N == 16 && (kSums ? K == 8 || K == 16 : K == (kTf32 ? 8 : 16)),
                "shape not emulated");
  static_assert(kSums == std::is_same_v<T, float> && kSums == std::is_void_v<Layout>, "type not emulated");
  static constexpr simt::Element kElement = kSums                       ? simt::Element::f32
                                            : kTf32                     ? simt::Element::tf32
                                            : std::is_same_v<T, __half> ? simt::Element::f16
                                                                        : simt::Element::bf16;

  using element_type = T;
  using storage_element_type = std::conditional_t<kTf32, float, T>;
  static constexpr int num_elements = kTf32 ? 4 : 8;
  storage_element_type x[num_elements];
};

// To nearest, ties away from zero.
inline float __float_to_tf32(float value) {
  return value != value ? value : __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu);
}

template <class Fragment>
void fill_fragment(Fragment& fragment, const typename Fragment::storage_element_type& value) {
  for (auto& element : fragment.x) element = value;
}

template <class Use, int K, class T, class Layout>
  requires(!std::is_void_v<Layout>)
void load_matrix_sync(fragment<Use, 16, 16, K, T, Layout>& to,
                      const typename fragment<Use, 16, 16, K, T, Layout>::storage_element_type* data,
                      unsigned ldm, SIMT_SITE) {
  simt::load_matrix(to.x, data, ldm, std::is_same_v<Use, matrix_a> ? simt::Use::a : simt::Use::b, to.kElement,
                    std::is_same_v<Layout, col_major>, file, line);
}

template <int K>
void load_matrix_sync(fragment<accumulator, 16, 16, K, float>& to, const float* data, unsigned ldm,
                      layout_t layout, SIMT_SITE) {
  simt::load_matrix(to.x, data, ldm, simt::Use::accumulator, to.kElement, layout == mem_col_major, file,
                    line);
}

template <int K>
void store_matrix_sync(float* data, const fragment<accumulator, 16, 16, K, float>& from, unsigned ldm,
                       layout_t layout, SIMT_SITE) {
  simt::store_matrix(data, from.x, ldm, layout == mem_col_major, file, line);
}

template <int K, class T, class LayoutA, class LayoutB>
void mma_sync(fragment<accumulator, 16, 16, K, float>& d, const fragment<matrix_a, 16, 16, K, T, LayoutA>& a,
              const fragment<matrix_b, 16, 16, K, T, LayoutB>& b,
              const fragment<accumulator, 16, 16, K, float>& c, SIMT_SITE) {
  simt::multiply(d.x, a.x, b.x, c.x, a.kElement, file, line);
}

}  // namespace nvcuda::wmma
