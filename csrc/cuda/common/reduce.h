// The second pass over partial sums:
//
//   sink(i, sum over p of parts[p * stride + locate(i)])
//
// The order of the sum depends only on the number of parts, so the bits are the same on every run. A block
// adds up to 256 parts of each of its outputs, and more than that take a further pass.
#pragma once

#include "cuda/common/launch.h"

namespace fastctr::gpu {

struct Parts {
  const void* data;
  DType dtype;
  int64_t count, stride;
};

struct InOrder {
  FASTCTR_DEVICE int64_t operator()(int64_t i) const { return i; }
};

// A sink that writes a vector, times a factor.
struct ToVector {
  void* data;
  DType dtype;
  int64_t factor = 1;

  template <class Real>
  FASTCTR_DEVICE void operator()(int64_t i, Real sum) const {
    write_as(data, dtype, i, sum * static_cast<Real>(factor));
  }
};

// A sink that writes up to three vectors, which lie end to end. A null one is skipped.
struct ToVectors {
  DType dtype;
  void* data[3];
  int64_t sizes[3];

  template <class Real>
  FASTCTR_DEVICE void operator()(int64_t i, Real sum) const {
#pragma unroll
    for (int v = 0; v < 3; i -= sizes[v++]) {
      if (data[v] && i >= 0 && i < sizes[v]) write_as(data[v], dtype, i, sum);
    }
  }
};

template <class Real, class Locate, class Sink>
struct SumParts {
  static constexpr int kThreads = 256, kPartsABlock = 256;
  using Shared = Real[kThreads];

  Parts parts;
  int64_t outputs;
  Locate locate;
  Sink sink;
  bool located = false;  // by an earlier pass
  Real* next = nullptr;  // where this pass leaves the parts of the next

  // The threads that share an output.
  FASTCTR_HOST_DEVICE int slices() const { return parts.count > 16 ? 8 : 1; }
  FASTCTR_HOST_DEVICE int64_t groups() const { return ceil_div(parts.count, kPartsABlock); }

  FASTCTR_DEVICE void operator()() const {
    const int width = kThreads / slices(), slice = threadIdx.x / width;
    const int64_t group = blockIdx.x % groups(), i = blockIdx.x / groups() * width + threadIdx.x % width;
    Real sum = 0;
    if (i < outputs) {
      const int64_t offset = group * kPartsABlock * parts.stride + (located ? i : locate(i));
      const int count = at_most(kPartsABlock, parts.count - group * kPartsABlock);
      with_storage<Real>(parts.dtype, [&]<class T>(Tag<T>) {
        const T* source = static_cast<const T*>(parts.data) + offset;
#pragma unroll 4
        for (int p = slice; p < count; p += slices()) sum += widen(source[p * parts.stride]);
      });
    }
    Shared& sums = shared<Shared>();
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (slice > 0 || i >= outputs) return;
#pragma unroll 1
    for (int other = threadIdx.x + width; other < kThreads; other += width) sum += sums[other];
    if (next) {
      next[group * outputs + i] = sum;
    } else {
      sink(i, sum);
    }
  }
};

template <class Real, class Sink, class Locate = InOrder>
void sum_parts(const Parts& parts, int64_t outputs, Sink sink, Runtime& runtime, Locate locate = {}) {
  SumParts<Real, Locate, Sink> pass{parts, outputs, locate, sink};
  do {
    const int64_t groups = pass.groups();
    pass.next = groups > 1 ? runtime.scratch<Real>(groups * outputs) : nullptr;
    launch(pass, groups * ceil_div(outputs, pass.kThreads / pass.slices()), runtime);
    pass.parts = {pass.next, kDType<Real>, groups, outputs};
    pass.located = true;
  } while (pass.next);
}

}  // namespace fastctr::gpu
