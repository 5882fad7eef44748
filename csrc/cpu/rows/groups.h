// The places of each distinct row in a list of rows, found by hashing, which costs far less than sorting.
//
// The list is first dealt into parts by a hash of the row. A part is then one thread's task: its hash table
// fits in L1, and no other part has its rows. Each row's places stay in the list's order, so its sum does not
// depend on how many parts or threads there are.
#pragma once

#include <bit>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

#include "cpu/common/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {

using Place = uint32_t;

inline void check_rows(const char* op, const int64_t* rows, int64_t count, int64_t table_rows) {
  if (count >= std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument(op + std::string(": a gradient may list up to 2^31 - 2 rows"));
  }
  // The sign bit is set if a row is negative, or past the last.
  const auto signs = [=](auto row)
                         FASTCTR_LAMBDA { return row | (static_cast<uint64_t>(table_rows - 1) - row); };
  using Words = Vec<uint64_t, kLanes<double>>;
  Words lanes = {};
  int64_t n = 0;
  for (; n + kWidth<Words> <= count; n += kWidth<Words>) {
    lanes |= signs(reinterpret_cast<const detail::Unaligned<Words>*>(rows + n)->value);
  }
  uint64_t any = 0;
  for (; n < count; ++n) any |= signs(static_cast<uint64_t>(rows[n]));
  unroll<kWidth<Words>>([&](int lane) { any |= lanes[lane]; });
  if (any >> 63 == 0) return;
  const int64_t bad =
      *std::find_if(rows, rows + count, [=](int64_t row) { return row < 0 || row >= table_rows; });
  throw std::out_of_range(op + (": rows must be in [0, " + std::to_string(table_rows)) + "), got " +
                          std::to_string(bad));
}

// The top `bits` bits of a multiplicative hash. With one factor for both, a part's rows would crowd into a
// few of its buckets.
inline constexpr uint64_t kPartFactor = 0xbf58476d1ce4e5b9, kBucketFactor = 0x9e3779b97f4a7c15;

FASTCTR_INLINE uint64_t hashed(uint64_t key, uint64_t factor, int bits) {
  return key * factor >> 1 >> (63 - bits);
}

// Each thread sorts one stretch of the list by part. A part is then a run of each stretch.
class Parts {
 public:
  Parts(const int64_t* rows, int64_t count, Runtime& runtime)
      : bits_(std::bit_width(static_cast<uint64_t>(count / tuning::rows::kPartRows))),
        stretches_(Workers::worthwhile(runtime, 8 * count)),
        stride_(round_up(size() + 2, kLine<Place>)),
        starts_(runtime.scratch<Place>(stretches_ * stride_)),
        places_(runtime.scratch<Place>(count)) {
    Workers(runtime, stretches_, 8 * count).deal([&](int64_t stretch, int64_t) {
      sort_by_part(rows, share(count, stretches_, stretch), starts_ + stretch * stride_);
    });
  }

  int64_t size() const { return int64_t{1} << bits_; }

  int64_t longest() const {
    int64_t most = 0;
    for (int64_t part = 0; part < size(); ++part) {
      int64_t length = 0;
      for (int64_t stretch = 0; stretch < stretches_; ++stretch) length += run(stretch, part).size();
      most = std::max(most, length);
    }
    return most;
  }

  // Copies a part's places, in order, and returns how many they are.
  int64_t copy_places(int64_t part, Place* target) const {
    Place* end = target;
    for (int64_t stretch = 0; stretch < stretches_; ++stretch) {
      end = std::copy(places_ + run(stretch, part).begin, places_ + run(stretch, part).end, end);
    }
    return end - target;
  }

 private:
  // A counting sort. The counts start two places up, so that the scatter leaves each part's start at its own
  // place.
  void sort_by_part(const int64_t* rows, Range mine, Place* starts) const {
    // Neighbouring rows share cache lines, so each run of 16 goes to one part.
    const auto part_of = [rows, bits = bits_](int64_t n) { return hashed(rows[n] >> 4, kPartFactor, bits); };
    Place* places = places_;
    std::fill_n(starts, size() + 2, 0);
    starts[0] = mine.begin;
    for (int64_t n = mine.begin; n < mine.end; ++n) ++starts[part_of(n) + 2];
    std::partial_sum(starts, starts + size() + 2, starts);
    for (int64_t n = mine.begin; n < mine.end; ++n) places[starts[part_of(n) + 1]++] = n;
  }

  Range run(int64_t stretch, int64_t part) const {
    const Place* starts = starts_ + stretch * stride_;
    return {starts[part], starts[part + 1]};
  }

  int bits_;
  int64_t stretches_, stride_;
  Place *starts_, *places_;
};

// Of one part: group k has the row rows[k], at places[starts[k]] to places[starts[k + 1] - 1].
struct Groups {
  int64_t* rows;
  Place *starts, *places;
  int64_t count = 0;

  // Room for parts of up to `longest` places, for each worker.
  struct Scratch {
    int64_t longest;
    Arrays<int64_t> rows;
    Arrays<Place> places;

    Scratch(const Workers& workers, int64_t longest)
        : longest(longest),
          rows(workers.scratch<int64_t>(2 * longest)),
          places(workers.scratch<Place>(4 * longest + 2 + (int64_t{1} << bucket_bits(longest)))) {}
  };

  Groups(const int64_t* list, const Parts& parts, int64_t part, const Scratch& scratch, int64_t worker)
      : rows(scratch.rows[worker]), starts(scratch.places[worker]), places(starts + scratch.longest + 2) {
    Place *own = places + scratch.longest, *group_of = own + scratch.longest,
          *buckets = group_of + scratch.longest;
    int64_t* listed = rows + scratch.longest;
    const int64_t length = parts.copy_places(part, own);
    for (int64_t i = 0; i < length; ++i) listed[i] = list[own[i]];  // by itself, so that the misses overlap
    count = number_rows(listed, length, buckets, rows, group_of);

    std::fill_n(starts, count + 2, 0);
    for (int64_t i = 0; i < length; ++i) ++starts[group_of[i] + 2];
    std::partial_sum(starts, starts + count + 2, starts);
    for (int64_t i = 0; i < length; ++i) places[starts[group_of[i] + 1]++] = own[i];
  }

 private:
  // A table that is mostly free seldom needs a second probe, which is a mispredicted branch. A long part is
  // as a rule a few rows many times over.
  static int bucket_bits(int64_t length) {
    return std::bit_width(
        static_cast<uint64_t>(std::max(std::min(length, 2 * tuning::rows::kPartRows) * 8, length)));
  }

  // Numbers the distinct rows as they come, and returns how many they are.
  static int64_t number_rows(const int64_t* listed, int64_t length, Place* buckets, int64_t* rows,
                             Place* group_of) {
    const int bits = bucket_bits(length);
    const uint64_t last_bucket = (uint64_t{1} << bits) - 1;
    std::fill_n(buckets, last_bucket + 1, std::numeric_limits<Place>::max());
    Place count = 0;
    for (int64_t i = 0; i < length; ++i) {
      // The row is written as that of the next group, which a free bucket stands for. So new rows need no
      // branch.
      const int64_t row = rows[count] = listed[i];
      uint64_t bucket = hashed(row, kBucketFactor, bits);
      while (rows[std::min(buckets[bucket], count)] != row) bucket = (bucket + 1) & last_bucket;
      const Place group = std::min(buckets[bucket], count);
      buckets[bucket] = group_of[i] = group;
      count += group == count;
    }
    return count;
  }
};

}  // namespace fastctr::cpu::FASTCTR_ISA
