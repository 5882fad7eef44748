// Small kernels for test_emulator.py. Each is right, unless `flaw` names one of the faults planted in it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <map>
#include <stdexcept>
#include <string>

#include "cuda/common/mma.h"

extern __shared__ __align__(128) unsigned char fastctr_shared[];

namespace {

using namespace fastctr::gpu;

__device__ float* shared() { return reinterpret_cast<float*>(fastctr_shared); }

// Reverses a block's values twice over, through shared memory.
__global__ void reverse(const float* in, float* out, int flaw) {
  const int t = threadIdx.x, n = blockDim.x, i = blockIdx.x * n + t;
  shared()[t] = in[i];
  if (flaw == 2) __syncwarp();
  if (flaw != 1 && flaw != 2) __syncthreads();
  const float value = shared()[n - 1 - t];
  if (flaw != 3) __syncthreads();
  shared()[t] = 2 * value;
  __syncthreads();
  out[i] = shared()[t];
}

__global__ void swap_neighbours(const float* in, float* out, int flaw) {
  shared()[threadIdx.x] = in[threadIdx.x];
  if (flaw != 1) __syncwarp();
  out[threadIdx.x] = shared()[threadIdx.x ^ 1];
}

// Passes values within halves of a warp, then across them by way of lanes 0 and 16 alone.
__global__ void halves(const float* in, float* out, int flaw) {
  const int t = threadIdx.x;
  const unsigned half = t < 16 ? 0xffff : 0xffff0000;
  shared()[t] = in[t];
  __syncwarp(half);
  const float first = shared()[(t & 16) ^ (flaw == 1 ? 16 : 0)];
  if (t % 16 == 0 && flaw != 2) __syncwarp(0x10001);
  __syncwarp(half);
  const float across = shared()[t ^ 16];
  __syncwarp(flaw == 3 ? half : ~0u);
  shared()[t] = first + across;
  __syncwarp(half);
  out[t] = shared()[t] + shared()[t & 16];
  __syncwarp(flaw == 4 ? 3u << (t & 30) : half);
  if (t % 16 == 0) shared()[t] = 0;
}

__global__ void diverge(const float* in, float* out, int flaw) {
  const bool odd = threadIdx.x % 2;
  if (flaw == 1 && odd) return;
  if (flaw == 2 && odd) {
    __syncthreads();
  } else {
    if (flaw == 3 && odd) __syncwarp();
    __syncthreads();
  }
  out[threadIdx.x] = in[threadIdx.x];
}

__global__ void copy(const float* in, float* out, int flaw) {
  const int t = threadIdx.x;
  float local[2] = {};
  local[flaw == 7 ? t : 0] = in[t + (flaw == 1) - (flaw == 2)];
  if (flaw != 8) shared()[t + (flaw == 3) - (flaw == 9)] = local[0];
  (flaw == 5 ? const_cast<float*>(in) : out)[flaw == 6 ? 0 : t + (flaw == 4)] = shared()[t];
  assert(flaw != 10);
}

__global__ void widen(const float* in, float* out, int flaw) {
  out[threadIdx.x] = __half2float(reinterpret_cast<const __half*>(in)[threadIdx.x + flaw]);
}

__global__ void copy_vectors(const float* in, float* out, int flaw) {
  const float4 value = reinterpret_cast<const float4*>(in + (flaw == 1))[threadIdx.x];
  reinterpret_cast<float4*>(out + 2 * (flaw == 2))[threadIdx.x] = {value.x, value.y, value.z, value.w};
}

__global__ void copy_async(const float* in, float* out, int flaw) {
  const int t = 4 * threadIdx.x;
  __pipeline_memcpy_async(shared() + t, in + t + (flaw == 1), 16, 4);
  __pipeline_commit();
  __pipeline_wait_prior(flaw == 2);
  for (int i = t; i < t + 4; ++i) out[i] = shared()[i];
}

__global__ void last_block_wins(const float* in, float* out, int) { out[threadIdx.x] = in[blockIdx.x]; }

__global__ void sum(const float* in, float* out, int) {
  float value = in[blockIdx.x * blockDim.x + threadIdx.x];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  if (threadIdx.x % 32 == 0) atomicAdd(out, value);
}

__global__ void shuffles(const float* in, float* out, int) {
  const int t = threadIdx.x;
  out[t] = __shfl_sync(~0u, in[t], 3, 8);
  out[32 + t] = __shfl_up_sync(~0u, in[t], 2, 16);
  out[64 + t] = __shfl_down_sync(~0u, in[t], 2, 16);
  out[96 + t] = __popc(__ballot_sync(t < 8 ? 0xff : ~0xffu, t % 2));
}

// out = A B^T for two row-major matrices of 16 rows by 32 bytes, rounded to T.
template <class T>
__global__ void product(const float* in, float* out, int flaw) {
  constexpr int kDepth = 32 / sizeof(T);
  const int lane = threadIdx.x;
  T* tile = reinterpret_cast<T*>(fastctr_shared);
  for (int i = lane; i < 32 * kDepth; i += 32) {
    if constexpr (std::is_same_v<T, __half>) {
      tile[i] = __float2half_rn(in[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      tile[i] = __float2bfloat16_rn(in[i]);
    } else {
      tile[i] = round_to_tf32(in[i]);
    }
  }
  if (flaw != 1) __syncwarp();
  if (flaw == 2 && lane == 31) return;
  const T* row = tile + lane % 16 * kDepth + lane / 16 * kDepth / 2;
  unsigned a[4], b[4];
  ldmatrix<false>(a, flaw == 3 ? row + 4 : flaw == 4 ? static_cast<const void*>(in) : row);
  ldmatrix<false>(b, row + 16 * kDepth + (flaw == 5 ? 8 : 0));
  if (flaw == 6) tile[lane] = {};
  for (int half = 0; half < 2; ++half) {
    float sums[4] = {};
    mma<T>(sums, a, {b[half], b[half + 2]});
    for (int i = 0; i < 4; ++i) out[(lane / 4 + i / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
}

// Transposes four 8 x 8 matrices of 16 bits as they are loaded, and again in registers.
__global__ void transposes(const float* in, float* out, int) {
  const int lane = threadIdx.x;
  for (int i = lane; i < 128; i += 32) shared()[i] = in[i];
  __syncwarp();
  unsigned straight[4], transposed[4];
  ldmatrix<false>(straight, shared() + 4 * lane);
  ldmatrix<true>(transposed, shared() + 4 * lane);
  for (int m = 0; m < 4; ++m) {
    out[32 * m + lane] = __uint_as_float(transposed[m]);
    out[128 + 32 * m + lane] = __uint_as_float(movmatrix(straight[m]));
  }
}

const std::map<std::string, void (*)(const float*, float*, int)> kKernels = {
    {"reverse", reverse},
    {"swap_neighbours", swap_neighbours},
    {"diverge", diverge},
    {"copy", copy},
    {"widen", widen},
    {"copy_vectors", copy_vectors},
    {"copy_async", copy_async},
    {"last_block_wins", last_block_wins},
    {"sum", sum},
    {"shuffles", shuffles},
    {"halves", halves},
    {"float16", product<__half>},
    {"bfloat16", product<__nv_bfloat16>},
    {"tf32", product<float>},
    {"transposes", transposes},
};

}  // namespace

// Gives the emulator's complaint, or null.
extern "C" __attribute__((visibility("default"))) const char* run(const char* name,
                                                                  const cudaLaunchConfig_t* config,
                                                                  int opt_in, const float* in, float* out,
                                                                  int flaw) {
  static std::string complaint;
  try {
    if (opt_in) cudaFuncSetAttribute(kKernels.at(name), cudaFuncAttributeMaxDynamicSharedMemorySize, opt_in);
    cudaLaunchKernelEx(config, kKernels.at(name), in, out, flaw);
    return nullptr;
  } catch (const std::runtime_error& error) {
    return (complaint = error.what()).c_str();
  }
}
