// Small kernels for test_emulator.py. Each is right, unless `flaw` names one of the faults planted in it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <cuda_runtime.h>
#include <mma.h>

#include <map>
#include <stdexcept>
#include <string>

extern __shared__ __align__(128) unsigned char fastctr_shared[];

namespace {

namespace wmma = nvcuda::wmma;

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

// out = A B^T for two row-major 16 x K matrices, rounded to T.
template <class T, int K>
__global__ void product(const float* in, float* out, int flaw) {
  using A = wmma::fragment<wmma::matrix_a, 16, 16, K, T, wmma::row_major>;
  auto* tile = reinterpret_cast<typename A::storage_element_type*>(fastctr_shared);
  for (int i = threadIdx.x; i < 32 * K; i += 32) {
    if constexpr (std::is_same_v<T, __half>) {
      tile[i] = __float2half_rn(in[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      tile[i] = __float2bfloat16_rn(in[i]);
    } else {
      tile[i] = wmma::__float_to_tf32(in[i]);
    }
  }
  if (flaw != 1) __syncwarp();
  if (flaw == 2 && threadIdx.x == 31) return;
  A a;
  wmma::fragment<wmma::matrix_b, 16, 16, K, T, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, K, float> c;
  wmma::fill_fragment(c, 0);
  wmma::load_matrix_sync(a, tile + 8 * (flaw == 3) + 16 * (flaw == 6) * threadIdx.x, K + 4 * (flaw == 4));
  wmma::load_matrix_sync(b, tile + 16 * K, K);
  wmma::mma_sync(c, a, b, c);
  wmma::store_matrix_sync(out + 8 * (flaw == 5), c, 16, wmma::mem_row_major);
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
    {"float16", product<__half, 16>},
    {"bfloat16", product<__nv_bfloat16, 16>},
    {"tf32", product<wmma::precision::tf32, 8>},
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
