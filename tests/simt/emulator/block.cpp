// Runs a block's threads as fibers.
//
// A thread runs until it has to wait, and a warp until all of it is at __syncthreads or has returned. That is
// the widest skew CUDA allows, so code that counts on lockstep fails.
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "emulator.h"

#ifndef __x86_64__
#error "the emulator's context switch is written for x86-64"
#endif

// Saves the callee-saved registers and the stack pointer, and resumes another stack.
extern "C" void simt_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .p2align 4
simt_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

// Kernels see these as constants, which to any one thread they are.
uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace simt {
namespace {

struct Thread {
  void* stack_pointer;
  uint3 index;
  unsigned mask;  // this and the rest: where it waits
  WarpOp op;
  const char* file;
  int line;
};

// Masks of lanes.
struct Warp {
  unsigned alive, ready, meeting;
};

Thread threads[kMaxThreads];
void* operands[kMaxThreads];
Warp warps[kMaxThreads / kWarp];
void* scheduler;
void (*kernel_body)(const void*);
const void* kernel_closure;
bool backwards;
thread_local bool in_grid;
std::string failure;  // a fiber's fault, on its way to the scheduler's stack

int first_lane(unsigned lanes) { return backwards ? 31 - std::countl_zero(lanes) : std::countr_zero(lanes); }

// Passes control to the next ready lane of the warp, or else to the scheduler.
inline void pass_on(void** save, int warp) {
  unsigned& ready = warps[warp].ready;
  if (!ready) return simt_switch(save, scheduler);
  const int lane = first_lane(ready);
  ready ^= 1u << lane;
  actor = warp * kWarp + lane;
  threadIdx = threads[actor].index;
  simt_switch(save, threads[actor].stack_pointer);
}

void thread_main() {
  kernel_body(kernel_closure);
  warps[actor / kWarp].alive ^= 1u << lane();
  pass_on(&threads[actor].stack_pointer, actor / kWarp);
}

uintptr_t map_stacks() {
  void* arena = mmap(nullptr, (kMaxThreads + 1) * kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (arena == MAP_FAILED) throw std::bad_alloc();
  const uintptr_t first = (reinterpret_cast<uintptr_t>(arena) + kStackBytes - 1) & -kStackBytes;
  for (int t = 0; t < kMaxThreads; ++t)
    mprotect(reinterpret_cast<void*>(first + t * kStackBytes), 4096, PROT_NONE);
  return first;
}

// A stack as simt_switch would leave it, about to enter thread_main. Tops are staggered over the cache's
// sets.
void* fresh_stack(int thread) {
  void** top = reinterpret_cast<void**>(stacks + (thread + 1) * kStackBytes - thread % 64 * 1088);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(thread_main);
  return top - 8;
}

bool same_place(const Thread& a, const Thread& b) {
  return a.line == b.line && (a.file == b.file || !std::strcmp(a.file, b.file));
}

[[noreturn]] void diverged(int waiting, int other) {
  const Thread &a = threads[waiting], &b = threads[other];
  const bool alive = warps[other / kWarp].alive >> other % kWarp & 1;
  const std::string place =
      alive ? std::string("waits at ") + b.file + ":" + std::to_string(b.line) : "returned";
  actor = waiting;
  fault("divergent barrier: thread %d waits at %s:%d, but thread %d %s", waiting, a.file, a.line, other,
        place.c_str());
}

// Completes one meeting of lanes that has all of its members, and makes them ready.
void complete_meeting(int index) {
  Warp& warp = warps[index];
  const int base = index * kWarp;
  int stuck = 0, absent = 0;
  for (unsigned rest = warp.meeting; rest; rest &= rest - 1) {
    stuck = base + std::countr_zero(rest);
    const Thread& leader = threads[stuck];
    const unsigned members = leader.mask & warp.alive;
    unsigned missing = members & ~warp.meeting;
    void* present[kWarp];
    for (int lane = 0; lane < kWarp; ++lane) {
      const Thread& thread = threads[base + lane];
      const bool member = members >> lane & 1;
      present[lane] = member ? operands[base + lane] : nullptr;
      if (member && !(missing >> lane & 1) &&
          (thread.op != leader.op || thread.mask != leader.mask || !same_place(thread, leader))) {
        missing |= 1u << lane;
      }
    }
    if (!missing) {
      actor = kWholeWarp + index;
      leader.op(present);
      warp.meeting ^= members;
      warp.ready = members;
      return;
    }
    absent = base + std::countr_zero(missing);
  }
  diverged(stuck, absent);
}

void run_warp(int index) {
  for (warps[index].ready = warps[index].alive; warps[index].ready;) {
    pass_on(&scheduler, index);
    if (!failure.empty()) throw std::runtime_error(failure);
    if (warps[index].meeting) complete_meeting(index);
  }
}

void run_block(int size) {
  const int count = (size + kWarp - 1) / kWarp;
  for (int t = 0; t < size; ++t) threads[t].stack_pointer = fresh_stack(t);
  for (int w = 0; w < count; ++w) warps[w] = {~0u >> std::max(0, (w + 1) * kWarp - size), 0, 0};
  begin_block();
  while (true) {
    int waiting = -1;
    for (int i = 0; i < count; ++i) {
      const int w = backwards ? count - 1 - i : i;
      run_warp(w);
      if (warps[w].alive) waiting = w * kWarp + std::countr_zero(warps[w].alive);
    }
    if (waiting < 0) return;
    for (int t = 0; t < size; ++t) {
      if (!(warps[t / kWarp].alive >> t % kWarp & 1) || !same_place(threads[t], threads[waiting])) {
        diverged(waiting, t);
      }
    }
    note_block_barrier();
  }
}

uint3 unravel(uint64_t index, const dim3& size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

struct Exchange {
  uint64_t sent, received;
  int source;
};

}  // namespace

uintptr_t stacks = map_stacks();
int actor;

void run_grid(const cudaLaunchConfig_t& config, void (*body)(const void*), const void* closure,
              bool reversed) {
  struct Scope {
    Scope() { in_grid = true; }
    ~Scope() { in_grid = false; }
  } scope;
  gridDim = config.gridDim, blockDim = config.blockDim;
  kernel_body = body, kernel_closure = closure, backwards = reversed;
  failure.clear();
  const int size = blockDim.x * blockDim.y * blockDim.z;
  for (int t = 0; t < size; ++t) threads[t].index = unravel(t, blockDim);
  const uint64_t blocks = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  for (uint64_t b = 0; b < blocks; ++b) {
    blockIdx = unravel(reversed ? blocks - 1 - b : b, gridDim);
    run_block(size);
  }
}

void fault(const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (!in_grid) throw std::runtime_error(text);

  char place[96];
  std::snprintf(place, sizeof place, "\nin %s %d of block (%u, %u, %u)",
                actor < kWholeWarp ? "thread" : "warp", actor % kWholeWarp, blockIdx.x, blockIdx.y,
                blockIdx.z);
  failure = std::string(text) + place;
  if (actor >= kWholeWarp) {
    const Thread& leader = threads[(actor - kWholeWarp) * kWarp];
    failure += std::string(" at ") + leader.file + ":" + std::to_string(leader.line);
  }
  if (!on_a_stack(reinterpret_cast<uintptr_t>(text))) throw std::runtime_error(failure);
  failure += describe_stack();
  simt_switch(&threads[actor].stack_pointer, scheduler);
  __builtin_unreachable();
}

int lane() { return actor % kWarp; }

void sync_block(const char* file, int line) {
  Thread& self = threads[actor];
  self.file = file, self.line = line;
  pass_on(&self.stack_pointer, actor / kWarp);
}

void meet(unsigned mask, WarpOp op, void* operand, const char* file, int line) {
  const unsigned bit = 1u << lane();
  if (!(mask & bit)) fault("lane %d is not in its own mask %#x", lane(), mask);
  Thread& self = threads[actor];
  self.mask = mask, self.op = op, self.file = file, self.line = line;
  operands[actor] = operand;
  warps[actor / kWarp].meeting |= bit;
  pass_on(&self.stack_pointer, actor / kWarp);
}

void sync_warp(unsigned mask, const char* file, int line) {
  constexpr WarpOp op = [](void* const* lanes) {
    const auto present = std::find_if(lanes, lanes + kWarp, std::identity{});
    note_warp_barrier(actor - kWholeWarp, *static_cast<unsigned*>(*present));
  };
  meet(mask, op, &mask, file, line);
}

uint64_t shuffle(unsigned mask, uint64_t bits, int source, const char* file, int line) {
  constexpr WarpOp op = [](void* const* lanes) {
    for (int lane = 0; lane < kWarp; ++lane) {
      auto* to = static_cast<Exchange*>(lanes[lane]);
      if (!to) continue;
      const auto* from = static_cast<Exchange*>(lanes[to->source]);
      to->received = from ? from->sent : ~uint64_t{0};  // undefined in CUDA, NaN here
    }
  };
  Exchange exchange{bits, 0, source};
  meet(mask, op, &exchange, file, line);
  return exchange.received;
}

unsigned ballot(unsigned mask, bool vote, const char* file, int line) {
  constexpr WarpOp op = [](void* const* lanes) {
    unsigned all = 0;
    for (int lane = 0; lane < kWarp; ++lane) all |= lanes[lane] ? *static_cast<unsigned*>(lanes[lane]) : 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (lanes[lane]) *static_cast<unsigned*>(lanes[lane]) = all;
    }
  };
  unsigned votes = unsigned{vote} << lane();
  meet(mask, op, &votes, file, line);
  return votes;
}

}  // namespace simt
