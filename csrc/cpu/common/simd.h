// Vectors of the instruction set being compiled, on GCC's and Clang's vector extensions.
//
// Arithmetic is in float or double. `load` and `store` convert from and to the 16-bit types, and need no
// alignment. Nothing here reads or writes past the elements that it is asked for.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "api/call.h"
#include "cpu/common/checks.h"
#include "cpu/common/tuning.h"

#define FASTCTR_INLINE [[gnu::always_inline]] inline
#define FASTCTR_LAMBDA __attribute__((always_inline))

namespace fastctr::cpu::FASTCTR_ISA {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type that sums of S are taken in.
template <class S>
using Real = std::conditional_t<std::is_same_v<S, double>, double, float>;

// Calls fn.operator()<S>() with the storage type of `dtype`.
template <class Fn>
void with_dtype(DType dtype, const Fn& fn) {
  switch (dtype) {
    case DType::f16:
      return fn.template operator()<Half>();
    case DType::bf16:
      return fn.template operator()<BFloat16>();
    case DType::f32:
      return fn.template operator()<float>();
    case DType::f64:
      return fn.template operator()<double>();
  }
}

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
inline constexpr int kLine = 64 / sizeof(T);  // elements in a cache line

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};

template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::Type;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class V>
inline constexpr int kWidth = sizeof(V) / sizeof(Element<V>);

// fn(0), ..., fn(N - 1) with no loop, so that arrays indexed by the argument stay in registers.
template <int N, class Fn>
FASTCTR_INLINE void unroll(const Fn& fn) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      FASTCTR_LAMBDA { (fn(I), ...); }(std::make_integer_sequence<int, N>{});
}

// Calls fn.operator()<count>() for a `count` from 1 to Max.
template <int Max, class Fn>
FASTCTR_INLINE void with_count(int64_t count, const Fn& fn) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, fn);
  }
  fn.template operator()<Max>();
}

// Calls fn.operator()<N>() with the largest power of two from Min to Max that is no more than `length`.
template <int Max, int Min = 1, class Fn>
FASTCTR_INLINE void with_width(int64_t length, const Fn& fn) {
  if constexpr (Max > Min) {
    if (length < Max) return with_width<Max / 2, Min>(length, fn);
  }
  fn.template operator()<Max>();
}

// Covers [0, length) with fn(start) for runs of N <= length. The last run overlaps the one before it, which
// takes the place of masks and scalar tails wherever doing an element twice does no harm.
template <int N, class Fn>
FASTCTR_INLINE void cover(int64_t length, const Fn& fn) {
  FASTCTR_ASSERT(length == 0 || length >= N);
  for (int64_t start = 0; start < length; start += N) fn(start + N < length ? start : length - N);
}

// The same two runs at a time: fn(start, second), with the other run at start + second.
template <int N, class Fn>
FASTCTR_INLINE void cover_pairs(int64_t length, const Fn& fn) {
  FASTCTR_ASSERT(length >= N);
  for (int64_t next = 0; next < length; next += 2 * N) {
    const int64_t start = next + N < length ? next : length - N;
    fn(start, start + 2 * N < length ? N : length - N - start);
  }
}

template <class To, class From>
FASTCTR_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <int N, class T>
FASTCTR_INLINE Vec<T, N> splat(T value) {
  return value - Vec<T, N>{};  // subtracting zero, unlike adding it, folds away
}

namespace detail {

template <int N>
FASTCTR_INLINE Vec<uint32_t, N> widen(Vec<uint16_t, N> v) {
#ifdef __AVX2__  // GCC 12 would do this in halves
  if constexpr (N == 8) return bits_as<Vec<uint32_t, N>>(_mm256_cvtepu16_epi32(bits_as<__m128i>(v)));
#endif
  return __builtin_convertvector(v, Vec<uint32_t, N>);
}

template <int N>
FASTCTR_INLINE Vec<float, N> from_half(Vec<uint16_t, N> v) {
  using Floats = Vec<float, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(v));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return _mm256_cvtph_ps(bits_as<__m128i>(v));
  if constexpr (N == 4) return _mm_cvtph_ps(_mm_cvtsi64_si128(bits_as<int64_t>(v)));
#endif
  const auto bits = widen<N>(v), shifted = (bits & 0x7fff) << 13, exponent = bits & 0x7c00;
  const auto subnormal = bits_as<Vec<uint32_t, N>>(bits_as<Floats>(shifted + (113 << 23)) - 0x1p-14f);
  const auto magnitude = exponent == 0x7c00 ? shifted + (224 << 23) : shifted + (112 << 23);
  return bits_as<Floats>((exponent == 0 ? subnormal : magnitude) | (bits & 0x8000) << 16);
}

template <int N>
FASTCTR_INLINE Vec<uint16_t, N> to_half(Vec<float, N> v) {
  using Halves = Vec<uint16_t, N>;
  using Words = Vec<uint32_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#endif
#ifdef __F16C__
  if constexpr (N == 8) return bits_as<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
  if constexpr (N == 4) return bits_as<Halves>(_mm_cvtsi128_si64(_mm_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)));
#endif
  // Adding 0.5 leaves a subnormal's bits, rounded to even, at the bottom of the float's.
  const Words bits = bits_as<Words>(v), magnitude = bits & 0x7fffffff;
  const Words subnormal = bits_as<Words>(bits_as<Vec<float, N>>(magnitude) + 0.5f) - (126 << 23);
  const Words normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words special = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = magnitude >= (143 << 23) ? special : magnitude < (113 << 23) ? subnormal : normal;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
}

template <int N>
FASTCTR_INLINE Vec<uint16_t, N> to_bfloat16(Vec<float, N> v) {
  using Words = Vec<uint32_t, N>;
  const Words bits = bits_as<Words>(v), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Words{} + 0x7fc0, Vec<uint16_t, N>);
}

// A vector in memory, at any address. Copying through it is one move, where memcpy can become two.
template <class V>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  V value;
};

}  // namespace detail

template <int N, class S>
FASTCTR_INLINE Vec<Real<S>, N> load(const S* source) {
  if constexpr (std::is_floating_point_v<S>) {
    return reinterpret_cast<const detail::Unaligned<Vec<S, N>>*>(source)->value;
  } else {
    const Vec<uint16_t, N> raw = reinterpret_cast<const detail::Unaligned<Vec<uint16_t, N>>*>(source)->value;
    if constexpr (std::is_same_v<S, Half>) return detail::from_half<N>(raw);
    return bits_as<Vec<float, N>>(detail::widen<N>(raw) << 16);
  }
}

template <class S>
FASTCTR_INLINE Vec<Real<S>> load(const S* source) {
  return load<kLanes<Real<S>>>(source);
}

template <class S, class V>
FASTCTR_INLINE void store(S* target, V v) {
  constexpr int N = kWidth<V>;
  if constexpr (std::is_floating_point_v<S>) {
    reinterpret_cast<detail::Unaligned<Vec<S, N>>*>(target)->value = v;
  } else if constexpr (std::is_same_v<S, Half>) {
    reinterpret_cast<detail::Unaligned<Vec<uint16_t, N>>*>(target)->value = detail::to_half<N>(v);
  } else {
    reinterpret_cast<detail::Unaligned<Vec<uint16_t, N>>*>(target)->value = detail::to_bfloat16<N>(v);
  }
}

#ifdef __AVX2__
inline constexpr bool kHasStreaming = true;
#else
inline constexpr bool kHasStreaming = false;
#endif

// A store past the caches, to an aligned address. `finish_streaming` must come before another thread reads
// it.
template <class S, class V>
FASTCTR_INLINE void stream(S* target, V v) {
  FASTCTR_ASSERT(reinterpret_cast<uintptr_t>(target) % (sizeof(S) * kWidth<V>) == 0);
#ifdef __AVX512F__
  if constexpr (sizeof(S) * kWidth<V> == 64)
    return _mm512_stream_ps(reinterpret_cast<float*>(target), bits_as<__m512>(v));
#endif
#ifdef __AVX2__
  if constexpr (std::is_floating_point_v<S> && sizeof(V) == 32)
    return _mm256_stream_ps(reinterpret_cast<float*>(target), bits_as<__m256>(v));
#endif
  store(target, v);
}

inline void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Lane i of the result, of N lanes, is lane index(i) of a followed by b.
template <int N, class V, class Index>
FASTCTR_INLINE Vec<Element<V>, N> shuffle(V a, V b, Index) {
  return [&]<int... I>(std::integer_sequence<int, I...>) FASTCTR_LAMBDA -> Vec<Element<V>, N> {
#if __has_builtin(__builtin_shufflevector)
    return __builtin_shufflevector(a, b, Index{}(I)...);
#else
    return Vec<Element<V>, N>{(Index{}(I) < kWidth<V> ? a : b)[Index{}(I) % kWidth<V>]...};
#endif
  }(std::make_integer_sequence<int, N>{});
}

template <class V>
FASTCTR_INLINE auto concat(V a, V b) {
  return shuffle<2 * kWidth<V>>(a, b, [](int i) { return i; });
}

// Adds the halves of `v` until N lanes are left.
template <int N, class V>
FASTCTR_INLINE Vec<Element<V>, N> fold(V v) {
  constexpr int kHalf = kWidth<V> / 2;
  if constexpr (kHalf < N) {
    return v;
  } else if constexpr (kHalf == 1) {
    return Vec<Element<V>, 1>{v[0] + v[1]};
  } else {
    return fold<N>(shuffle<kHalf>(v, v, [](int i) { return i; }) +
                   shuffle<kHalf>(v, v, [](int i) { return kHalf + i; }));
  }
}

// Transposes the 4 x 4 block in each group of four lanes.
template <class V>
FASTCTR_INLINE void transpose_quads(V (&v)[4]) {
  constexpr int N = kWidth<V>;
  const auto low = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * N; };
  const auto high = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * N + 2; };
  const V a = shuffle<N>(v[0], v[2], low), b = shuffle<N>(v[1], v[3], low);
  const V c = shuffle<N>(v[0], v[2], high), d = shuffle<N>(v[1], v[3], high);
  v[0] = shuffle<N>(a, b, low);
  v[1] = shuffle<N>(a, b, high);
  v[2] = shuffle<N>(c, d, low);
  v[3] = shuffle<N>(c, d, high);
}

// The sums over the lanes of four vectors.
template <class V>
FASTCTR_INLINE Vec<Element<V>, 4> sum_lanes(V a, V b, V c, V d) {
  if constexpr (kWidth<V> < 4) {
    return Vec<Element<V>, 4>{fold<1>(a)[0], fold<1>(b)[0], fold<1>(c)[0], fold<1>(d)[0]};
  } else {
    V v[4] = {a, b, c, d};
    transpose_quads(v);
    return fold<4>((v[0] + v[1]) + (v[2] + v[3]));
  }
}

// A mask of the last `count` lanes.
template <class V>
FASTCTR_INLINE auto last_lanes(int64_t count) {
  return [&]<int... I>(std::integer_sequence<int, I...>) FASTCTR_LAMBDA {
    return V{I...} >= static_cast<Element<V>>(kWidth<V> - count);
  }(std::make_integer_sequence<int, kWidth<V>>{});
}

// The terms that N lanes add in one block. Wider vectors take no more than eight lanes do, so that a long sum
// is as exact with them.
template <int N>
inline constexpr int64_t kLaneBlock = kSumBlock * std::min(N, 8);

// Gives a sum, and leaves zero in its place. Vectors must not go through templates of the standard library,
// such as std::exchange: the linker would keep one copy for all instruction sets, which pass them in
// different ways.
template <class V>
FASTCTR_INLINE V drain(V& sum) {
  const V held = sum;
  sum = V{};
  return held;
}

// Adds up runs of kSumRun terms, in two levels.
template <class V>
struct Cascade {
  V settled = {}, recent = {};
  int count = 0;

  FASTCTR_INLINE void add(V run) {
    recent += run;
    if (++count % kSumRun == 0) settled += drain(recent);
  }
  FASTCTR_INLINE V total() const { return settled + recent; }
};

// The sum of term(i) over [0, count), in such runs.
template <class V, class Term>
FASTCTR_INLINE V sum_in_runs(int64_t count, const Term& term) {
  Cascade<V> total;
  for (int64_t first = 0; first < count; first += kSumRun) {
    V run = term(first);
    for (int64_t i = first + 1, end = std::min(count, first + kSumRun); i < end; ++i) run += term(i);
    total.add(run);
  }
  return total.total();
}

// Lanes that add up to the sum over [0, length) of term(i), a V of the terms from i on. `length` is at least
// a V. A ragged end is read as the last V, less the terms already counted.
template <class V, class Term>
FASTCTR_INLINE V lane_sums(int64_t length, const Term& term) {
  constexpr int N = kWidth<V>;
  FASTCTR_ASSERT(length >= N);
  const int64_t whole = length & -N;
  V total = term(0);
  for (int64_t i = N; i < whole;) {
    V sum = {};
    for (const int64_t end = std::min(whole, i + kLaneBlock<N>); i < end; i += N) sum += term(i);
    total += sum;
  }
  return whole < length ? total + (last_lanes<V>(length - whole) ? term(length - N) : V{}) : total;
}

// The sum over [0, length) of term<N>(i), the N terms from i on.
template <class T, class Term>
FASTCTR_INLINE T sum_terms(int64_t length, const Term& term) {
  T result;
  with_width<kLanes<T>>(length, [&]<int N>() FASTCTR_LAMBDA {
    result = fold<1>(lane_sums<Vec<T, N>>(
        length, [&](int64_t i) FASTCTR_LAMBDA { return term.template operator()<N>(i); }))[0];
  });
  return result;
}

template <class T>
T dot(int64_t length, const T* a, const T* b) {
  return sum_terms<T>(length,
                      [=]<int N>(int64_t i) FASTCTR_LAMBDA { return load<N>(a + i) * load<N>(b + i); });
}

// NaN stays NaN, as in torch.
template <class V>
FASTCTR_INLINE V relu(V v) {
  return v < 0 ? V{} : v;
}

// fn(offset) for each vector of a matrix whose rows have room for whole vectors.
template <class T, class Fn>
FASTCTR_INLINE void for_vectors(int64_t rows, int64_t columns, int64_t ld, const Fn& fn) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes<T>) fn(i * ld + j);
  }
}

// target += factor * source, likewise.
template <class T>
FASTCTR_INLINE void add_to(T* target, const T* source, int64_t count, std::type_identity_t<T> factor = 1) {
  for_vectors<T>(1, count, 0, [=](int64_t at) FASTCTR_LAMBDA {
    store(target + at, load(target + at) + factor * load(source + at));
  });
}

}  // namespace fastctr::cpu::FASTCTR_ISA
