// Loads and stores of the first lanes of a vector, for the ragged end of a row that must not be run over.
#pragma once

#include "cpu/common/simd.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
class FirstLanes {
 public:
  static constexpr int N = kLanes<T>;

  FASTCTR_INLINE explicit FirstLanes(int64_t count) : count_(count) {
    FASTCTR_ASSERT(0 < count && count <= N);
  }

  // The other lanes are zeros.
  FASTCTR_INLINE Vec<T> load(const T* source) const {
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(bits(), source);
#endif
    if (count_ == N) return FASTCTR_ISA::load(source);
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && N == 8) return _mm256_maskload_ps(source, words());
#endif
    return load_each(source, count_);
  }

  FASTCTR_INLINE void store(T* target, Vec<T> v) const {
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(target, bits(), v);
#endif
    if (count_ == N) return FASTCTR_ISA::store(target, v);
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4 && N == 8) return _mm256_maskstore_ps(target, words(), v);
#endif
    store_each(target, v, count_);
  }

 private:
  FASTCTR_INLINE uint16_t bits() const { return (1u << count_) - 1; }

#ifdef __AVX2__
  FASTCTR_INLINE __m256i words() const {
    return bits_as<__m256i>(Vec<int32_t, 8>{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int32_t>(count_));
  }
#endif

  [[gnu::noinline]] static Vec<T> load_each(const T* source, int64_t count) {
    Vec<T> v = {};
    for (int lane = 0; lane < N - 1; ++lane) {
      if (lane < count) v[lane] = source[lane];
    }
    return v;
  }

  [[gnu::noinline]] static void store_each(T* target, Vec<T> v, int64_t count) {
    for (int lane = 0; lane < N - 1; ++lane) {
      if (lane < count) target[lane] = v[lane];
    }
  }

  int64_t count_;
};

// The lanes that the last vector of a row of `length` has in use.
template <class T>
FASTCTR_INLINE FirstLanes<T> last_vector_of(int64_t length) {
  return FirstLanes<T>(((length - 1) & (kLanes<T> - 1)) + 1);
}

}  // namespace fastctr::cpu::FASTCTR_ISA
