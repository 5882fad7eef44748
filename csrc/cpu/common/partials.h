// A sum over the batch, such as a weight's gradient, taken on many threads in an order that none of them
// affects.
//
// The batch comes in blocks. They are cut into parts by the shape alone, each part has a partial sum of its
// own, and `total` adds those up in order.
#pragma once

#include <numeric>

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {

// The elements of all the partial sums together, unless accuracy needs more parts. An op whose threads can
// only take whole parts gets more than one that can also cut a part into groups.
enum class Budget : int64_t { grouped = 4 << 20, whole_parts = 16 << 20 };

template <class T>
class Partials {
 public:
  // `size` is a multiple of kLanes. A part has `least_blocks` or more, to be worth writing and adding up.
  Partials(Runtime& runtime, int64_t size, int64_t blocks, Budget budget, int64_t least_blocks = 1)
      : runtime_(runtime), size_(size), blocks_(blocks) {
    const int64_t affordable =
        std::clamp<int64_t>(static_cast<int64_t>(budget) / std::max<int64_t>(size, 1), 1, kMostParts);
    parts_ = std::max(std::min(affordable, blocks / least_blocks), ceil_div(blocks, kSumBlock));
    data_ = size ? runtime.scratch<T>(parts_ * size) : nullptr;
  }

  int64_t parts() const { return parts_; }
  Range blocks(int64_t part) const { return share(blocks_, parts_, part); }
  T* operator[](int64_t part) const { return data_ + part * size_; }  // uninitialised

  // Into how many groups each part's sum must be cut to keep `threads` evenly busy.
  int64_t groups_for(int64_t threads) const {
    return parts_ >= 4 * threads ? 1 : threads / std::gcd(threads, parts_);
  }

  T* total() const {
    if (parts_ == 1 || size_ == 0) return data_;
    Workers(runtime_, size_ / kLanes<T>, 2 * parts_ * size_).split([&](Range vectors, int64_t) {
      T* first = data_ + vectors.begin * kLanes<T>;
      sum_rows({first, 0}, {first, size_}, parts_, vectors.size() * kLanes<T>);
    });
    return data_;
  }

 private:
  static constexpr int64_t kMostParts = 64;

  Runtime& runtime_;
  int64_t size_, blocks_, parts_;
  T* data_;
};

}  // namespace fastctr::cpu::FASTCTR_ISA
