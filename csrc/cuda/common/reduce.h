// The second pass over partial sums:
//
//   sink(i, sum over p of parts[p * stride + i])
//
// The order of the sum depends only on the sizes, so the bits are the same on every run. A block
// adds up to 1024 parts of each of its outputs, and more than that take a further pass.
#pragma once

#include "cuda/common/launch.h"

namespace fastctr::gpu {

struct Parts {
  const void* data;
  DType dtype;
  int64_t count, stride;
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

template <class Real, class Sink>
struct SumParts {
  static constexpr int kThreads = 256, kPartsABlock = 1024;
  using Shared = Real[kThreads];

  Parts parts;
  int64_t outputs;
  Sink sink;
  unsigned groups;  // of up to 1024 parts
  int shift;        // 2^shift threads share an output, each with a slice of the parts
  Real* next;       // where this pass leaves the parts of the next

  FASTCTR_HOST_DEVICE int width() const { return kThreads >> shift; }

  FASTCTR_DEVICE void operator()() const {
    const int slices = 1 << shift, slice = (threadIdx.x << shift) / kThreads;
    const int64_t group = groups > 1 ? blockIdx.x % groups : 0;
    const int64_t i =
        int64_t{groups > 1 ? blockIdx.x / groups : blockIdx.x} * width() + (threadIdx.x - slice * width());
    Real sum = 0;
    if (i < outputs) {
      const int count = at_most(kPartsABlock, parts.count - group * kPartsABlock);
      with_storage<Real>(parts.dtype, [&]<class T>(Tag<T>) {
        Cursor<const T> source{
            static_cast<const T*>(parts.data) + (group * kPartsABlock + slice) * parts.stride + i,
            slices * parts.stride};
#pragma unroll 8
        for (int p = slice; p < count; p += slices) sum += widen(*source.next());
      });
    }
    if (shift) {
      Shared& sums = shared<Shared>();
      sums[threadIdx.x] = sum;
      __syncthreads();
      if (slice > 0) return;
#pragma unroll 8
      for (int other = threadIdx.x + width(); other < kThreads; other += width()) sum += sums[other];
    }
    if (i >= outputs) return;
    if (next) {
      next[group * outputs + i] = sum;
    } else {
      sink(i, sum);
    }
  }
};

template <class Real, class Sink>
void sum_parts(const Parts& parts, int64_t outputs, Sink sink, Runtime& runtime) {
  constexpr int64_t kOutputsThatFillADevice = 64 << 10;
  SumParts<Real, Sink> pass{parts, outputs, sink};
  do {
    pass.groups = static_cast<unsigned>(ceil_div(pass.parts.count, pass.kPartsABlock));
    const int64_t most_alone = outputs < kOutputsThatFillADevice ? 16 : 64;
    pass.shift = pass.parts.count <= most_alone ? 0 : pass.parts.count <= 8 * most_alone ? 3 : 5;
    pass.next = pass.groups > 1 ? runtime.scratch<Real>(pass.groups * outputs) : nullptr;
    launch(pass, pass.groups * ceil_div(outputs, pass.width()), runtime);
    pass.parts = {pass.next, kDType<Real>, pass.groups, outputs};
  } while (pass.next);
}

}  // namespace fastctr::gpu
