// Launching, and what the current device can do.
//
// A kernel is a struct of its arguments with `kThreads` and a const `operator()` that each thread runs. It
// may also have `kMinBlocks`, the blocks on a multiprocessor that its registers must leave room for;
// `Shared`, the layout of its shared memory; `Math`, its policy from policy.h; and `threads()`, if a block is
// to have fewer than `kThreads`.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

#include "cuda/common/numeric.h"

extern __shared__ __align__(128) unsigned char fastctr_shared[];

namespace fastctr::gpu {

template <class Layout>
FASTCTR_DEVICE Layout& shared() {
  return *reinterpret_cast<Layout*>(fastctr_shared);
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or torch would report it again, against its own next launch
  throw std::runtime_error(std::string("fastctr: CUDA error: ") + cudaGetErrorString(status));
}

template <class Kernel>
inline constexpr int kMinBlocksOf = 1;
template <class Kernel>
  requires(Kernel::kMinBlocks > 0)
inline constexpr int kMinBlocksOf<Kernel> = Kernel::kMinBlocks;

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, kMinBlocksOf<Kernel>) entry(const Kernel kernel) {
  if constexpr (requires { requires !Kernel::Math::kCompiled; }) {
    __trap();  // with_math never chooses a policy that the loaded code lacks
  } else {
    kernel();
  }
}

template <class Kernel>
constexpr int64_t shared_bytes() {
  if constexpr (requires { typename Kernel::Shared; }) {
    return sizeof(typename Kernel::Shared);
  } else {
    return 0;
  }
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }
inline int shared_limit() { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

// How many blocks of a kernel the device is sure to run at once.
template <class Kernel>
int64_t resident_blocks(int64_t extra_shared = 0) {
  const int64_t bytes = std::max<int64_t>(shared_bytes<Kernel>() + extra_shared, 1);
  return std::clamp<int64_t>(shared_limit() / bytes, 1, kMinBlocksOf<Kernel>) * multiprocessors();
}

// `extra_shared` bytes follow the kernel's `Shared`.
template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, Runtime& runtime, int64_t extra_shared = 0) {
  constexpr int64_t kSharedWithoutAsking = 48 << 10;
  if (blocks > std::numeric_limits<int>::max()) check(cudaErrorInvalidConfiguration);
  const int64_t bytes = shared_bytes<Kernel>() + extra_shared;
  if (bytes > kSharedWithoutAsking) {
    // Always the same value, so that two host threads cannot lower it under each other.
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_limit()));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(Kernel::kThreads);
  if constexpr (requires { kernel.threads(); }) config.blockDim = dim3(kernel.threads());
  config.dynamicSmemBytes = bytes;
  config.stream = static_cast<cudaStream_t>(runtime.stream());
  check(cudaLaunchKernelEx(&config, entry<Kernel>, kernel));
}

struct Probe {
  static constexpr int kThreads = 1;
  FASTCTR_DEVICE void operator()() const {}
};

// Whether the code that this device runs was compiled for sm_80 or later. The device's own capability does
// not say: a build for sm_75 runs on any later card through its PTX.
inline bool runs_sm80_code() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, entry<Probe>));
  return attributes.ptxVersion >= 80;
}

}  // namespace fastctr::gpu
