// The exponential that a softmax needs.
#pragma once

#include <cmath>

#include "cpu/common/simd.h"

namespace fastctr::cpu::FASTCTR_ISA {

// e^x for x <= 0, within about one rounding. NaN stays NaN, and what would be subnormal is zero.
FASTCTR_INLINE Vec<float> exp_nonpositive(Vec<float> x) {
  using Words = Vec<uint32_t, kLanes<float>>;
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vec<float> shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec<float> r = x - n * kLn2High - n * kLn2Low;  // |r| <= ln(2) / 2, where Taylor's degree 7 is enough
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Vec<float> series = splat<kLanes<float>>(1.f / 5040);
  unroll<7>([&](int i) FASTCTR_LAMBDA { series = series * r + kTaylor[i]; });
  const Vec<float> power = bits_as<Vec<float>>((bits_as<Words>(shifted) + 127) << 23);
  return x < -87.f ? Vec<float>{} : series * power;
}

FASTCTR_INLINE Vec<double> exp_nonpositive(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

}  // namespace fastctr::cpu::FASTCTR_ISA
