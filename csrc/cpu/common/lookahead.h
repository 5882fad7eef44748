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
  void start(Range next = {}) {
    next_ = next;
    expected_work_ = std::exchange(work_, 0);
    regions_ = region_ = 0;
    bytes_ = owed_ = pace_ = 0;
  }

  // Adds the next block of a tensor, in the order of use.
  void add(Input tensor, DType dtype, int64_t length) { add_samples(tensor, dtype, length, next_); }

  // Adds any samples of a tensor, such as those that this block is going to write.
  void add_samples(Input tensor, DType dtype, int64_t length, Range batch) {
    if (tensor && batch.size() > 0) add_rows(samples(tensor, dtype).at(batch.begin), batch.size(), length);
  }

  void add_rows(Source matrix, int64_t rows, int64_t columns) {
    FASTCTR_ASSERT(regions_ < kMostRegions);
    if (matrix.ld == columns) columns *= std::exchange(rows, 1);
    const int64_t size = size_of(matrix.dtype), bytes = rows * (columns * size + kLineBytes);
    if (expected_work_ == 0 || bytes_ + bytes > kMostAheadBytes) return;
    const auto row = reinterpret_cast<uintptr_t>(matrix.data);
    pending_[regions_++] = {row, row & -kLineBytes, rows, columns * size, matrix.ld * size};
    bytes_ += bytes;
    pace_ = ceil_div(bytes_ << kFractionBits, expected_work_);
  }

  // Reports some work, in any unit that the whole kernel keeps to, and fetches its share.
  FASTCTR_INLINE void advance(int64_t work) {
    work_ += work;
    if (region_ < regions_) fetch(work);
  }

 private:
  static constexpr int kMostRegions = 8, kFractionBits = 10, kLineBytes = 64;

  struct Region {
    uintptr_t row, line;  // the addresses that come next
    int64_t rows, row_bytes, stride_bytes;
  };

  [[gnu::noinline]] void fetch(int64_t work) {
    owed_ += work * pace_;
    int64_t lines = (owed_ >> kFractionBits) / kLineBytes;
    owed_ -= lines * kLineBytes << kFractionBits;
    while (lines > 0 && region_ < regions_) {
      Region& region = pending_[region_];
      const uintptr_t end = region.row + region.row_bytes;
      uintptr_t line = region.line;
      for (; lines > 0 && line < end; --lines, line += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(line), /*write=*/0, /*as far as L2*/ 2);
      if (line >= end) {
        region.row += region.stride_bytes;
        line = region.row & -kLineBytes;
        region_ += --region.rows == 0;
      }
      region.line = line;
    }
  }

  Range next_ = {};
  Region pending_[kMostRegions];
  int regions_ = 0, region_ = 0;
  int64_t work_ = 0, expected_work_ = 0, bytes_ = 0;
  int64_t pace_ = 0, owed_ = 0;  // bytes for each unit of work, and bytes not yet fetched; in fixed point
};

}  // namespace fastctr::cpu::FASTCTR_ISA
