// The places of each distinct row in a list of rows, found by hashing, which costs far less than sorting.
//
// The list is first dealt into parts by a hash of the row. A part is then one thread's task: its hash table
// fits in L1, and no other part has its rows. Each row's places stay in the list's order, so its sum does not
// depend on how many parts or threads there are.
#pragma once

#include <bit>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cpu/common/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {

inline void check_rows(const char* op, const int64_t* rows, int64_t count, int64_t table_rows) {
  uint64_t largest = 0;
  for (int64_t n = 0; n < count; ++n) largest = std::max(largest, static_cast<uint64_t>(rows[n]));
  if (largest < static_cast<uint64_t>(table_rows)) return;
  throw std::out_of_range(op + (": rows must be in [0, " + std::to_string(table_rows)) + "), got " +
                          std::to_string(static_cast<int64_t>(largest)));
}

// The top `bits` bits of a multiplicative hash. With one factor for both, a part's rows would crowd into a
// few of its buckets.
inline constexpr uint64_t kPartFactor = 0xbf58476d1ce4e5b9, kBucketFactor = 0x9e3779b97f4a7c15;

FASTCTR_INLINE uint64_t hashed(int64_t key, uint64_t factor, int bits) {
  return static_cast<uint64_t>(key) * factor >> 1 >> (63 - bits);
}

class Parts {
 public:
  Parts(const int64_t* rows, int64_t count, Runtime& runtime)
      : bits_(std::bit_width(static_cast<uint64_t>(count / tuning::rows::kPartRows))),
        starts_(runtime.scratch<int64_t>(size() + 2)),
        places_(runtime.scratch<int64_t>(count)) {
    std::fill_n(starts_, size() + 2, 0);
    for (int64_t n = 0; n < count; ++n) ++starts_[part_of(rows[n]) + 2];
    largest_ = *std::max_element(starts_, starts_ + size() + 2);
    std::partial_sum(starts_, starts_ + size() + 2, starts_);
    for (int64_t n = 0; n < count; ++n) places_[starts_[part_of(rows[n]) + 1]++] = n;
  }

  int64_t size() const { return int64_t{1} << bits_; }
  int64_t largest() const { return largest_; }
  const int64_t* places(int64_t part) const { return places_ + starts_[part]; }
  int64_t length(int64_t part) const { return starts_[part + 1] - starts_[part]; }

 private:
  // Neighbouring rows share cache lines, so each run of 16 goes to one part.
  uint64_t part_of(int64_t row) const { return hashed(row / 16, kPartFactor, bits_); }

  int bits_;
  int64_t *starts_, *places_, largest_;
};

// Of one part: group k has the row rows[k], at places[starts[k]] to places[starts[k + 1] - 1].
struct Groups {
  int64_t *rows, *starts, *places;
  int64_t count = 0;

  static int64_t scratch_for(int64_t length) { return 4 * length + 2 + (int64_t{1} << bucket_bits(length)); }

  Groups(const int64_t* list, const int64_t* own, int64_t length, int64_t* scratch)
      : rows(scratch), starts(rows + length), places(starts + length + 2) {
    constexpr int64_t kFree = -1;
    const int bits = bucket_bits(length);
    const uint64_t last_bucket = (uint64_t{1} << bits) - 1;
    int64_t *group_of = places + length, *buckets = group_of + length;
    std::fill_n(buckets, last_bucket + 1, kFree);
    std::fill_n(starts, length + 2, 0);
    for (int64_t i = 0; i < length; ++i) group_of[i] = list[own[i]];  // apart, so that the misses overlap
    for (int64_t i = 0; i < length; ++i) {
      // The row is written as the next group's first. So a free bucket matches too, with no branch to
      // mispredict.
      const int64_t row = rows[count] = group_of[i];
      uint64_t bucket = hashed(row, kBucketFactor, bits);
      const auto group_in = [&](uint64_t at) { return std::min<uint64_t>(buckets[at], count); };
      while (rows[group_in(bucket)] != row) bucket = (bucket + 1) & last_bucket;
      const int64_t group = group_in(bucket);
      buckets[bucket] = group_of[i] = group;
      count += group == count;
      ++starts[group + 2];
    }
    std::partial_sum(starts, starts + count + 2, starts);
    for (int64_t i = 0; i < length; ++i) places[starts[group_of[i] + 1]++] = own[i];
  }

 private:
  static int bucket_bits(int64_t length) { return std::bit_width(static_cast<uint64_t>(2 * length)); }
};

}  // namespace fastctr::cpu::FASTCTR_ISA
