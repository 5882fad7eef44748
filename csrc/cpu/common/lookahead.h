// Fetches a thread's next block of samples into L2, a little with each step of the work on this block.
//
// A kernel that reads a block and then computes on it leaves first the arithmetic idle, and then the memory.
// Fetching all of the next block at once is no better, since a core has room for only a dozen misses.
#pragma once

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {

class Lookahead {
 public:
  // Starts on a block. It is taken to be as much work as the one before it, so the first fetches nothing.
  void start(Range next) {
    next_ = next;
    expected_work_ = std::exchange(work_, 0);
    regions_ = region_ = 0;
    bytes_ = owed_ = pace_ = 0;
  }

  // Adds the next block of a tensor, in the order of use.
  void add(Input tensor, DType dtype, int64_t length) { add_samples(tensor, dtype, length, next_); }

  // Adds any samples of a tensor, such as those that this block is going to write. A tensor with large gaps
  // between its samples is left to the processor.
  void add_samples(Input tensor, DType dtype, int64_t length, Range batch) {
    if (!tensor || tensor.stride > 2 * length || batch.size() <= 0 || expected_work_ == 0) return;
    FASTCTR_ASSERT(regions_ < kMostRegions);
    const char* begin = static_cast<const char*>(samples(tensor, dtype).at(batch.begin).data);
    const int64_t bytes = ((batch.size() - 1) * tensor.stride + length) * size_of(dtype);
    if (bytes_ + bytes > kMostAheadBytes) return;
    pending_[regions_++] = {begin, begin + bytes};
    bytes_ += bytes;
    pace_ = ceil_div(bytes_ << kFractionBits, expected_work_);
  }

  // Reports some work, in any unit that the whole kernel keeps to, and fetches its share.
  FASTCTR_INLINE void advance(int64_t work) {
    work_ += work;
    if (region_ == regions_) return;
    owed_ += work * pace_;
    Region& region = pending_[region_];
    const char *next = region.next, *end = std::min(region.end, next + (owed_ >> kFractionBits));
    for (; next < end; next += 64) __builtin_prefetch(next, /*write=*/0, /*as far as L2*/ 2);
    owed_ -= (next - region.next) << kFractionBits;
    region.next = next;
    region_ += next >= region.end;
  }

 private:
  static constexpr int kMostRegions = 8, kFractionBits = 10;

  struct Region {
    const char *next, *end;
  };

  Range next_ = {};
  Region pending_[kMostRegions];
  int regions_ = 0, region_ = 0;
  int64_t work_ = 0, expected_work_ = 0, bytes_ = 0;
  int64_t pace_ = 0, owed_ = 0;  // bytes for each unit of work, and bytes not yet fetched; in fixed point
};

}  // namespace fastctr::cpu::FASTCTR_ISA
