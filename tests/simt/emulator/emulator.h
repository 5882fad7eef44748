// What the emulator's own files share. One launch runs at a time, and one block of it at a time.
#pragma once

#include <string>
#include <vector>

#include "simt.h"

#define SIMT_EXPORT extern "C" __attribute__((visibility("default")))

#pragma GCC visibility push(hidden)
namespace simt {

constexpr int kWarp = 32, kMaxThreads = 1024, kMaxShared = 227 << 10;
constexpr int kPoison = 0xff;  // repeated, a NaN in every floating type

// The only stream that work may go to. It is not the default one.
inline const auto kStream = reinterpret_cast<cudaStream_t>(0x57ea);

// block.cpp: the threads of a block.

// Each thread's stack is an aligned slot of one arena, so an address tells whose stack it is on.
constexpr uintptr_t kStackBytes = 256 << 10;
extern uintptr_t stacks;
inline bool on_a_stack(uintptr_t address) { return address - stacks < kMaxThreads * kStackBytes; }

// Who touches memory: a thread by its index, or one of these.
constexpr int kWholeWarp = kMaxThreads;            // plus the warp's index: its ldmatrix instructions
constexpr int kSeveralLanes = kWholeWarp + kWarp;  // plus the warp's index
constexpr int kSeveralWarps = kSeveralLanes + kWarp;
extern int actor;

void run_grid(const cudaLaunchConfig_t& config, void (*body)(const void*), const void* closure,
              bool reversed);

// Waits for the lanes in `mask`, then has `op` run once with each lane's operand, or null for a lane not
// there.
using WarpOp = void (*)(void* const* operands);
void meet(unsigned mask, WarpOp op, void* operand, const char* file, int line);

// memory.cpp: bounds and races.

// Device memory: runs of `run` bytes, `stride` apart, over `bytes` in all.
struct Extent {
  const void* owner;
  char* data;
  size_t bytes, stride, run;
  bool writable;
};

std::vector<Extent>& extents();  // those of the calling host thread

void begin_launch(size_t shared_bytes, const void* closure, size_t closure_bytes, bool find_races);
void begin_block();
bool used_global_atomics();
void note_block_barrier();
void note_warp_barrier(int warp, unsigned lanes);
bool is_shared(const void* address);
void check_aligned(const char* what, const void* address, size_t bytes);
void check_access(const void* address, size_t bytes, bool write);
void check_global(const void* address, size_t bytes, bool write);

// device.cpp: launches.

// The source lines of the kernel that the running thread is in, innermost first.
std::string describe_stack();

}  // namespace simt
#pragma GCC visibility pop
