// The emulator's entry points, which the stand-ins for CUDA's headers call.
//
// They take scalars and pointers only: g++ does not instrument the copy of a struct into a call.
#pragma once

#include <cstddef>
#include <cstdint>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  void* attrs;
  unsigned numAttrs;
};

// Threads that meet must come from the same place in the source. A return address would not do, since the
// optimiser may duplicate a call.
#define SIMT_SITE const char *file = __builtin_FILE(), int line = __builtin_LINE()

#pragma GCC visibility push(hidden)
namespace simt {

struct Device {
  int ordinal, capability, shared_bytes, multiprocessors;  // capability 80 is sm_80
};

const Device& device();
void allow_shared(const void* kernel, int bytes);
void fill(void* data, int byte, size_t bytes, cudaStream_t stream);

// Every thread calls `body(closure)`. The closure holds the kernel's arguments.
void launch(const cudaLaunchConfig_t& config, const void* kernel, void (*body)(const void*),
            const void* closure, size_t closure_bytes);

// Ends the launch with a C++ exception that names the thread, the kernel and the source line.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

int lane();
void sync_block(const char* file, int line);
void sync_warp(unsigned mask, const char* file, int line);
uint64_t shuffle(unsigned mask, uint64_t bits, int source, const char* file, int line);
unsigned ballot(unsigned mask, bool vote, const char* file, int line);

// Checks the target of an atomic, which the caller then updates unobserved.
void check_atomic(void* address, size_t bytes);

void copy_async(void* shared, const void* global, size_t bytes, size_t zeros);
void commit_copies();
void wait_for_copies(size_t batches_left);

enum class Element { f16, bf16, tf32 };

void multiply(float* sums, const unsigned* a, const unsigned* b, Element element, const char* file, int line);
void load_matrices(unsigned* matrices, const void* row, bool transposed, const char* file, int line);
unsigned transpose(unsigned matrix, const char* file, int line);

}  // namespace simt
#pragma GCC visibility pop
