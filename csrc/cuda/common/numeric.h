// The four storage types, the type that each is summed in, and vector access to them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "api/call.h"

#define FASTCTR_DEVICE __device__ __forceinline__

namespace fastctr::gpu {

using Half = __half;
using BFloat = __nv_bfloat16;

template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
inline constexpr DType kDType = std::is_same_v<T, Half>     ? DType::f16
                                : std::is_same_v<T, BFloat> ? DType::bf16
                                : std::is_same_v<T, float>  ? DType::f32
                                                            : DType::f64;

FASTCTR_DEVICE float widen(Half value) { return __half2float(value); }
FASTCTR_DEVICE float widen(BFloat value) { return __bfloat162float(value); }
FASTCTR_DEVICE float widen(float value) { return value; }
FASTCTR_DEVICE double widen(double value) { return value; }

template <class T>
FASTCTR_DEVICE T narrow(RealOf<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, BFloat>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

template <class To, class From>
FASTCTR_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return narrow<To>(widen(value));
  }
}

// `limit`, or as much of it as `left` has room for.
FASTCTR_HOST_DEVICE constexpr int at_most(int limit, int64_t left) {
  return left < limit ? static_cast<int>(left) : limit;
}

// N elements that move in one instruction, or in one for each 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T v[N];

  FASTCTR_DEVICE T& operator[](int i) { return v[i]; }
  FASTCTR_DEVICE const T& operator[](int i) const { return v[i]; }
};

// Host: whether 32 bits can index a matrix.
constexpr bool fits_int(int64_t rows, int64_t columns) { return rows <= INT32_MAX / columns; }

template <class Real, int N>
FASTCTR_DEVICE Real dot(const Vec<Real, N>& a, const Vec<Real, N>& b) {
  Real sum = a[0] * b[0];
#pragma unroll
  for (int e = 1; e < N; ++e) sum += a[e] * b[e];
  return sum;
}

// The elements in 16 bytes.
template <class T>
inline constexpr int kWidest = 16 / sizeof(T);

// nvcc splits the copy of a vector of CUDA's 16-bit classes, so those move as plain words.
template <int Bytes>
using WordsOf = std::conditional_t<Bytes == 16, uint4, std::conditional_t<Bytes == 8, uint2, unsigned>>;
template <class T, int N>
using Words = std::conditional_t<std::is_class_v<T> && (N > 1), WordsOf<sizeof(T) * N>, Vec<T, N>>;

template <class To, class From>
FASTCTR_DEVICE To same_bits(const From& from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
  }
}

// 16-bit types are rounded two to an instruction.
template <class T, int N>
FASTCTR_DEVICE Vec<T, N> narrow(const Vec<RealOf<T>, N>& values) {
  if constexpr (sizeof(T) > 2) {
    return values;
  } else if constexpr (N == 1) {
    return {narrow<T>(values[0])};
  } else {
    Vec<unsigned, N / 2> words;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float first = values[2 * i], second = values[2 * i + 1];
      words[i] = std::is_same_v<T, Half> ? same_bits<unsigned>(__floats2half2_rn(first, second))
                                         : same_bits<unsigned>(__floats2bfloat162_rn(first, second));
    }
    return same_bits<Vec<T, N>>(words);
  }
}

template <int N, class T>
FASTCTR_DEVICE Vec<T, N> load(const T* source) {
  const Words<T, N> words = *reinterpret_cast<const Words<T, N>*>(source);
  return same_bits<Vec<T, N>>(words);
}

template <int N, class T>
FASTCTR_DEVICE void store(T* target, const Vec<T, N>& values) {
  *reinterpret_cast<Words<T, N>*>(target) = same_bits<Words<T, N>>(values);
}

// For some address expressions nvcc breaks a plain store into words. The intrinsic is the same store, whole.
template <int N, class T>
FASTCTR_DEVICE void store_global(T* target, const Vec<T, N>& values) {
  if constexpr (N == 1) {
    *target = values[0];
  } else {
    using Word = WordsOf<alignof(Vec<T, N>)>;
    constexpr int kWords = sizeof values / sizeof(Word);
    const auto words = same_bits<Vec<Word, kWords>>(values);
#pragma unroll
    for (int i = 0; i < kWords; ++i) __stwb(reinterpret_cast<Word*>(target) + i, words[i]);
  }
}

// N elements as they came from memory, widened only when they are used. Unpacking 16-bit values any sooner
// would wait for each of a batch of conditional loads in turn. Zeros until fetched.
template <class T, int N = 1>
class Fetched {
 public:
  FASTCTR_DEVICE void fetch(const T* source) {
    if constexpr (sizeof(T) * N == 2) {
      words_[0] = *reinterpret_cast<const unsigned short*>(source);
    } else {
      words_ = load<kWords>(reinterpret_cast<const Word*>(source));
    }
  }

  FASTCTR_DEVICE T raw(int i = 0) const {
    if constexpr (sizeof(T) == 2) {
      return same_bits<T>(static_cast<unsigned short>(words_[i / 2] >> i % 2 * 16));
    } else {
      return words_[i];
    }
  }

  FASTCTR_DEVICE RealOf<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat>) {
      return __uint_as_float(i % 2 ? words_[i / 2] & 0xffff0000 : words_[i / 2] << 16);
    } else {
      return widen(raw(i));
    }
  }

 private:
  using Word = std::conditional_t<sizeof(T) == 2, unsigned, T>;
  static constexpr int kWords = sizeof(T) == 2 ? (N + 1) / 2 : N;
  Vec<Word, kWords> words_{};
};

template <class T, class Step = int64_t>
struct Cursor {
  T* at;
  Step step;

  FASTCTR_DEVICE T* next() {
    T* here = at;
    at += step;
    return here;
  }
};

// Whether rows that start at `data`, `stride` elements apart, can be accessed n at a time. n is a power of
// two.
template <class T>
FASTCTR_HOST_DEVICE bool aligned(const T* data, int64_t stride, int n) {
  return ((reinterpret_cast<std::uintptr_t>(data) / sizeof(T) | stride) & (n - 1)) == 0;
}

template <class T>
struct Tag {
  using type = T;
};

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Host: calls `body` with the Tag of a dtype.
template <class Body>
void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::f16:
      return body(Tag<Half>{});
    case DType::bf16:
      return body(Tag<BFloat>{});
    case DType::f32:
      return body(Tag<float>{});
    case DType::f64:
      return body(Tag<double>{});
  }
}

// Device: the same, among the types that `Held` can stand for. A float may come from or go to 16 bits. This
// branch at a kernel's edges saves compiling its main loop once for each storage type.
template <class Held, class Body>
FASTCTR_DEVICE void with_storage([[maybe_unused]] DType dtype, Body body) {
  if constexpr (std::is_same_v<Held, float>) {
    if (dtype == DType::f16) return body(Tag<Half>{});
    if (dtype == DType::bf16) return body(Tag<BFloat>{});
  }
  body(Tag<Held>{});
}

template <class Real>
FASTCTR_DEVICE Real read_as(const void* data, DType dtype, int64_t index) {
  Real value;
  with_storage<Real>(dtype, [&]<class T>(Tag<T>) { value = widen(static_cast<const T*>(data)[index]); });
  return value;
}

template <class Real>
FASTCTR_DEVICE void write_as(void* data, DType dtype, int64_t index, Real value) {
  with_storage<Real>(dtype, [&]<class T>(Tag<T>) { static_cast<T*>(data)[index] = narrow<T>(value); });
}

}  // namespace fastctr::gpu
