// A sum over the batch, such as a weight's gradient, taken on many threads in an order that none of them
// affects.
//
// The batch comes in blocks. They are cut into parts by the shape alone, each part has a partial sum of its
// own, and `total` adds those up in order.
#pragma once

#include <numeric>

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
class Partials {
 public:
  // `size` is a multiple of kLanes. A part has `least_blocks` or more, to be worth writing and adding up.
  Partials(Runtime& runtime, int64_t size, int64_t blocks, Budget budget, int64_t least_blocks = 1)
      : runtime_(runtime), size_(size), blocks_(blocks) {
    FASTCTR_ASSERT(size % kLanes<T> == 0 && blocks > 0);
    const int64_t affordable =
        std::clamp<int64_t>(static_cast<int64_t>(budget) / std::max<int64_t>(size, 1), 1, kMostParts);
    parts_ = std::max(std::min(affordable, blocks / least_blocks), ceil_div(blocks, kSumBlock));
    sums_ = allocate_arrays<T>(runtime, parts_, size);
  }

  int64_t parts() const { return parts_; }
  Range blocks(int64_t part) const { return share(blocks_, parts_, part); }
  T* operator[](int64_t part) const { return sums_[part]; }  // uninitialised

  // One block of a part.
  struct Step {
    int64_t part, block;
    int64_t next;  // the block that the same worker takes after it, or one past the last
    bool add;      // false for the first block of the part
  };

  // fn(step) for the blocks of a part, in order. `next_part` is the worker's next, if it is a part at all.
  template <class Fn>
  void for_blocks(int64_t part, int64_t next_part, const Fn& fn) const {
    const Range mine = blocks(part);
    const int64_t after = next_part < parts_ ? blocks(next_part).begin : blocks_;
    for (int64_t block = mine.begin; block < mine.end; ++block)
      fn(Step{part, block, block + 1 < mine.end ? block + 1 : after, block > mine.begin});
  }

  // The same for all the parts of a hand.
  template <class Fn>
  void for_blocks(Workers::Hand hand, const Fn& fn) const {
    for (; hand; hand.advance()) for_blocks(hand.task, hand.next, fn);
  }

  // Into how many groups each part's sum must be cut to keep `threads` evenly busy.
  int64_t groups_for(int64_t threads) const {
    return parts_ >= 4 * threads ? 1 : threads / std::gcd(threads, parts_);
  }

  T* total() const {
    if (parts_ == 1 || size_ == 0) return sums_[0];
    Workers(runtime_, size_ / kLanes<T>, 2 * parts_ * size_).split([&](Range vectors, int64_t) {
      T* first = sums_[0] + vectors.begin * kLanes<T>;
      sum_rows({first, 0}, {first, sums_.stride}, parts_, vectors.size() * kLanes<T>);
    });
    return sums_[0];
  }

 private:
  Runtime& runtime_;
  int64_t size_, blocks_, parts_;
  Arrays<T> sums_;
};

}  // namespace fastctr::cpu::FASTCTR_ISA
