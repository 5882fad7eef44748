// Stands in for CUDA's header: the keywords, the runtime calls and the intrinsics that csrc/cuda uses.
#pragma once

#include <math.h>

#include <bit>
#include <cassert>
#include <cstring>
#include <type_traits>

#include "simt.h"

// A kernel is inlined whole, as nvcc does it, so that every access is an assignment that g++ instruments.
#define __global__ __attribute__((flatten, noipa))
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// On a local variable this is an error, as it should be: only dynamic shared memory is emulated.
#define __shared__ __attribute__((visibility("hidden")))

#pragma GCC visibility push(hidden)
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;  // reads of a dim3 would be instrumented
#pragma GCC visibility pop
constexpr int warpSize = 32;

// The runtime. A call that CUDA would refuse throws, so it cannot pass unseen.

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorMemoryAllocation,
  cudaErrorNoKernelImageForDevice
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrMultiProcessorCount,
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  const char* texts[] = {"no error", "invalid configuration", "out of memory",
                         "no kernel image is available for execution on the device"};
  return texts[error];
}

inline cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = simt::device().ordinal;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  const simt::Device& device = simt::device();
  if (ordinal != device.ordinal) simt::fault("device %d is not the current one", ordinal);
  const int values[] = {device.capability / 10,
                        device.capability % 10,
                        device.shared_bytes,
                        device.shared_bytes + (device.capability >= 80 ? 1024 : 0),
                        device.capability == 75 ? 1024 : 2048,
                        device.multiprocessors};
  *value = values[attribute];
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  simt::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
  return cudaSuccess;
}

struct cudaFuncAttributes {
  int ptxVersion;
};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  if (simt::device().capability < 75) return cudaErrorNoKernelImageForDevice;
  attributes->ptxVersion = simt::device().capability;
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream = nullptr) {
  simt::fill(data, byte, bytes, stream);
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "arguments are copied as bytes");
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "arguments are limited to 4 KB");
  [&](Parameters... values) {
    const auto closure = [=] { kernel(values...); };
    const auto body = [](const void* erased) { (*static_cast<decltype(&closure)>(erased))(); };
    simt::launch(*config, reinterpret_cast<const void*>(kernel), body, &closure, sizeof closure);
  }(static_cast<Arguments&&>(arguments)...);
  return cudaSuccess;
}

// Barriers and warp collectives.

inline void __syncthreads(SIMT_SITE) { simt::sync_block(file, line); }
inline void __syncwarp(unsigned mask = ~0u, SIMT_SITE) { simt::sync_warp(mask, file, line); }
inline unsigned __ballot_sync(unsigned mask, int vote, SIMT_SITE) {
  return simt::ballot(mask, vote, file, line);
}
inline int __any_sync(unsigned mask, int vote, SIMT_SITE) {
  return simt::ballot(mask, vote, file, line) != 0;
}
inline int __all_sync(unsigned mask, int vote, SIMT_SITE) {
  return simt::ballot(mask, !vote, file, line) == 0;
}

namespace simt {

template <class T>
T exchange(unsigned mask, T value, int source, int width, const char* file, int line) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  if (width > warpSize || !std::has_single_bit(unsigned(width))) fault("a shuffle of width %d", width);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source, file, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace simt

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize, SIMT_SITE) {
  return simt::exchange(mask, value, (simt::lane() & -width) | (source & (width - 1)), width, file, line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize, SIMT_SITE) {
  const int lane = simt::lane(), source = lane - int(delta);
  return simt::exchange(mask, value, source >= (lane & -width) ? source : lane, width, file, line);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize, SIMT_SITE) {
  const int lane = simt::lane(), source = lane + int(delta);
  return simt::exchange(mask, value, source < (lane & -width) + width ? source : lane, width, file, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip, int width = warpSize, SIMT_SITE) {
  const int lane = simt::lane(), source = lane ^ flip;
  return simt::exchange(mask, value, source < (lane & -width) + width ? source : lane, width, file, line);
}

// Memory and arithmetic.

template <class T>
__attribute__((noipa, no_sanitize("thread"))) T atomicAdd(T* address, std::type_identity_t<T> value) {
  simt::check_atomic(address, sizeof(T));
  const T old = *address;
  *address = old + value;
  return old;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

[[noreturn]] inline void __trap() { simt::fault("trap"); }

#undef assert
#define assert(condition) ((condition) ? void() : simt::fault("assertion failed: %s", #condition))

#define SIMT_VECTORS(name, T)                        \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  struct alignas(16) name##4 { T x, y, z, w; };      \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }
SIMT_VECTORS(float, float)
SIMT_VECTORS(int, int)
SIMT_VECTORS(uint, unsigned)
#undef SIMT_VECTORS

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return static_cast<unsigned __int128>(a) * b >> 64; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto pick = [&](int i) { return unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}
inline int __popc(unsigned bits) { return std::popcount(bits); }
