// The exponential that a softmax or a sigmoid needs.
#pragma once

#include <cmath>

#include "cpu/common/simd.h"

namespace fastctr::cpu::FASTCTR_ISA {

// Replaces each x <= 0 with e^x, within about one rounding. NaN stays NaN, and what would be subnormal is
// zero. The vectors take each step in turn, so that none waits for its step before.
template <int N>
FASTCTR_INLINE void exp_nonpositive(Vec<float> (&x)[N]) {
  using Words = Vec<uint32_t, kLanes<float>>;
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves the exponent of 2^n in the low bits
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  // Of least error for |r| <= ln(2) / 2, from the degree 6 down.
  constexpr float kSeries[] = {
      1.3814613e-3f, 8.3687100e-3f, 4.1668387e-2f, 0.16666521f, 0.49999994f, 1.f, 1.f};
  Vec<float> power[N], series[N];
  unroll<N>([&](int i) FASTCTR_LAMBDA { power[i] = x[i] * 1.44269504f + kRound; });
  unroll<N>([&](int i) FASTCTR_LAMBDA {
    const Vec<float> n = power[i] - kRound, r = x[i] - n * kLn2High - n * kLn2Low;
    const auto vanishes = x[i] < -87.f;
    power[i] = vanishes ? Vec<float>{} : bits_as<Vec<float>>(bits_as<Words>(power[i]) << 23);
    x[i] = vanishes ? Vec<float>{} : r;
    series[i] = splat<kLanes<float>>(kSeries[0]);
  });
  unroll<6 * N>([&](int step) FASTCTR_LAMBDA {
    series[step % N] = series[step % N] * x[step % N] + kSeries[step / N + 1];
  });
  unroll<N>([&](int i) FASTCTR_LAMBDA { x[i] = series[i] * power[i]; });
}

template <int N>
FASTCTR_INLINE void exp_nonpositive(Vec<double> (&x)[N]) {
  unroll<N>([&](int n) FASTCTR_LAMBDA {
    Vec<double> powers = {};
    for (int i = 0; i < kLanes<double>; ++i) powers[i] = std::exp(x[n][i]);
    x[n] = powers;
  });
}

template <class V>
FASTCTR_INLINE V exp_of_nonpositive(V x) {
  V one[] = {x};
  exp_nonpositive(one);
  return one[0];
}

}  // namespace fastctr::cpu::FASTCTR_ISA
