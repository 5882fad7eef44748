// A stable radix sort, lowest digit first, over only the bits that the ids use. On the CPU, torch's own sort
// would take a third of FFM's step at small sizes.
#pragma once

#include <bit>
#include <numeric>

#include "cpu/common/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {

// Gives [2,count]: the ids in order, and the place that each came from. They must not be negative.
inline const int64_t* sort_ids(const int64_t* ids, int64_t count, Runtime& runtime) {
  int64_t* result = runtime.scratch<int64_t>(2 * count);
  uint64_t used = 1;
  for (int64_t n = 0; n < count; ++n) used |= static_cast<uint64_t>(ids[n]);
  const int64_t widest = std::clamp<int64_t>(std::bit_width(static_cast<uint64_t>(count)) - 1, 4, 11);
  const int64_t passes = ceil_div(std::bit_width(used), widest),
                bits = ceil_div(std::bit_width(used), passes);
  const int64_t digits = int64_t{1} << bits;
  int64_t* starts = runtime.scratch<int64_t>(digits + 1);
  int64_t* spare = runtime.scratch<int64_t>(passes > 1 ? 2 * count : 0);

  const int64_t* order = nullptr;
  for (int64_t pass = 0; pass < passes; ++pass) {
    const auto digit = [&](int64_t id) { return static_cast<uint64_t>(id) >> pass * bits & (digits - 1); };
    const bool into_result = (passes - pass) % 2;
    int64_t *next_ids = into_result ? result : spare,
            *next_order = into_result ? result + count : spare + count;
    std::fill_n(starts, digits + 1, 0);
    for (int64_t n = 0; n < count; ++n) ++starts[digit(ids[n]) + 1];
    std::partial_sum(starts, starts + digits, starts);
    for (int64_t n = 0; n < count; ++n) {
      const int64_t place = starts[digit(ids[n])]++;
      next_ids[place] = ids[n];
      next_order[place] = order ? order[n] : n;
    }
    ids = next_ids, order = next_order;
  }
  return result;
}

}  // namespace fastctr::cpu::FASTCTR_ISA
