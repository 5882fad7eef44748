// Stands in for CUDA's header. A copy lands as late as it may, at the wait, and its target is NaN until then.
#pragma once

#include "cuda_runtime.h"

inline void __pipeline_memcpy_async(void* shared, const void* global, size_t bytes, size_t zeros = 0) {
  simt::copy_async(shared, global, bytes, zeros);
}

inline void __pipeline_commit() { simt::commit_copies(); }
inline void __pipeline_wait_prior(size_t batches_left) { simt::wait_for_copies(batches_left); }
