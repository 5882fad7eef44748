// A block's working arrays, for kernels whose needs grow with the shape. They lie in shared memory where they
// fit and in scratch where they do not, so that one kernel serves every shape.
#pragma once

#include <algorithm>

#include "cuda/common/launch.h"

namespace fastctr::gpu {

// `blocks`, or as many of them as can each have `bytes` of scratch.
inline int64_t affordable(int64_t blocks, int64_t bytes) {
  constexpr int64_t kBudget = 32 << 20;
  return std::clamp<int64_t>(kBudget / std::max<int64_t>(bytes, 1), 1, blocks);
}

class Workspace {
 public:
  // Makes room for an array, aligned for any access, and gives its offset.
  template <class T>
  int64_t reserve(int64_t count) {
    const int64_t offset = bytes_;
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), 32);
    return offset;
  }

  // Whether a multiprocessor has the shared memory for two blocks.
  bool fits() const { return bytes_ <= shared_limit() / 2; }
  int64_t shared_bytes() const { return scratch_ ? 0 : bytes_; }

  // Settles where the arrays lie, and gives how many of `blocks` there is room for.
  int64_t place(int64_t blocks, Runtime& runtime) {
    if (fits()) return blocks;
    blocks = affordable(blocks, bytes_);
    scratch_ = runtime.scratch<unsigned char>(blocks * bytes_);
    return blocks;
  }

  // A kernel that runs only if the arrays fit says so, and gets shared memory's own instructions.
  template <class T, bool Fits = false>
  FASTCTR_DEVICE T* array(int64_t offset) const {
    return reinterpret_cast<T*>((Fits || !scratch_ ? fastctr_shared : scratch_ + blockIdx.x * bytes_) +
                                offset);
  }

 private:
  int64_t bytes_ = 0;
  unsigned char* scratch_ = nullptr;
};

}  // namespace fastctr::gpu
