// Checks every load and store of a kernel.
//
// Kernels are compiled with -fsanitize=thread,alignment,bounds, but linked to the callbacks at the end of
// this file instead of a sanitizer's runtime. An access must lie in the thread's stack, in the shared memory
// that the launch asked for, or in a tensor of the call. Two accesses to shared memory race if one is a write
// and no barrier that covers both lies between them, in whatever order they happened to run.
#include <algorithm>
#include <bit>
#include <cstring>

#include "emulator.h"

alignas(128) unsigned char fastctr_shared[simt::kMaxShared];
// The initialised part of this library, which holds the kernels' constants.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _edata[];

namespace simt {
namespace {

// The clock counts barriers. A stamp is its reading, shifted, plus the actor.
using Stamp = uint64_t;
constexpr Stamp kTick = 1 << 16;
Stamp clock = kTick, block_synced, warp_synced[kMaxThreads / kWarp];
// After barriers of some lanes: [thread][lane], up to when the thread is ordered after that lane of its warp.
Stamp lanes_synced[kMaxThreads][kWarp];

// The last accesses to two bytes of shared memory. Accesses to single bytes are not tracked.
struct Cell {
  Stamp write, read;
  unsigned readers;  // the lanes behind `read`, where one warp has them all

  bool operator==(const Cell&) const = default;
};
Cell cells[kMaxShared / 2];

struct Copy {
  void* to;
  unsigned char data[16];
  size_t bytes, batch;
};

struct Pipeline {
  std::vector<Copy> copies;
  size_t committed;
};
Pipeline pipelines[kMaxThreads];

size_t shared_size;
bool tracking, global_atomics, used_pipelines;
std::vector<Extent> visible;  // to the running kernel
uint16_t hints[1 << 16];      // by cache line, the index of the visible extent that last held an access

size_t offset_in(const void* base, const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base);
}

int actor_of(Stamp stamp) { return stamp % kTick; }
int warp_of(int who) { return who < kWholeWarp ? who / kWarp : who < kSeveralWarps ? who % kWarp : -1; }

unsigned lanes_of(int who) { return who < kWholeWarp ? 1u << who % kWarp : ~0u; }

// Whether an earlier access by `lanes` is ordered before what the current actor does now.
inline bool ordered(Stamp earlier, unsigned lanes) {
  if (earlier < block_synced || actor_of(earlier) == actor) return true;
  const int warp = warp_of(actor);
  if (warp_of(actor_of(earlier)) != warp) return false;
  if (earlier < warp_synced[warp]) return true;
  if (actor >= kWholeWarp) return false;
  for (lanes &= ~lanes_of(actor); lanes; lanes &= lanes - 1) {
    if (earlier >= lanes_synced[actor][std::countr_zero(lanes)]) return false;
  }
  return true;
}

[[noreturn]] void race(size_t offset, bool write, const char* earlier, Stamp stamp) {
  const int who = actor_of(stamp);
  const std::string other = who < kWholeWarp      ? "thread " + std::to_string(who)
                            : who < kSeveralWarps ? "warp " + std::to_string(warp_of(who))
                                                  : "several warps";
  fault("missing barrier: a %s of shared byte %zu races with a %s by %s", write ? "write" : "read", offset,
        earlier, other.c_str());
}

[[gnu::noinline]] void check_shared(size_t offset, size_t bytes, bool write) {
  if (offset + bytes > shared_size) {
    fault("out of bounds: a %s of %zu bytes at shared byte %zu of %zu", write ? "write" : "read", bytes,
          offset, shared_size);
  }
  if (!tracking) return;
  const Stamp now = clock + actor;
  Cell before{~Stamp{0}, 0, 0}, after{};  // neighbouring cells mostly share their history
  for (Cell *cell = cells + offset / 2, *end = cell + bytes / 2; cell < end; ++cell) {
    if (*cell != before) {
      before = *cell;
      if (!ordered(before.write, lanes_of(actor_of(before.write)))) {
        race((cell - cells) * 2, write, "write", before.write);
      }
      if (ordered(before.read, before.readers)) {
        after = write ? Cell{now, 0, 0} : Cell{before.write, now, lanes_of(actor)};
      } else {
        if (write) race((cell - cells) * 2, write, "read", before.read);
        const int warp = warp_of(actor);
        const int several = warp_of(actor_of(before.read)) == warp ? kSeveralLanes + warp : kSeveralWarps;
        after = {before.write, clock + several, before.readers | lanes_of(actor)};
      }
    }
    *cell = after;
  }
}

inline bool holds(const Extent& extent, const void* address, size_t bytes) {
  const size_t offset = offset_in(extent.data, address);
  if (offset >= extent.bytes || bytes > extent.bytes - offset) return false;
  return extent.run >= extent.stride || offset % extent.stride + bytes <= extent.run;
}

[[noreturn]] void stray(const std::vector<Extent>& known, const void* address, size_t bytes, bool write) {
  const char* kind = write ? "write" : "read";
  const auto distance = [&](const Extent& extent) {
    const auto offset = static_cast<ptrdiff_t>(offset_in(extent.data, address));
    return std::max({-offset, offset - static_cast<ptrdiff_t>(extent.bytes) + 1, ptrdiff_t{0}});
  };
  const auto nearest = std::ranges::min_element(known, {}, distance);
  if (nearest == known.end()) fault("out of bounds: a %s of %zu bytes at %p", kind, bytes, address);
  if (holds(*nearest, address, bytes)) fault("a write to an input");
  fault("out of bounds: a %s of %zu bytes at byte %td of the nearest tensor, an %s that spans %zu", kind,
        bytes, static_cast<ptrdiff_t>(offset_in(nearest->data, address)),
        nearest->writable ? "output" : "input", nearest->bytes);
}

inline bool allows(const Extent& extent, const void* address, size_t bytes, bool write) {
  return holds(extent, address, bytes) && (extent.writable || !write);
}

// The index of the extent that allows an access.
size_t check_in(const std::vector<Extent>& known, const void* address, size_t bytes, bool write) {
  for (const Extent& extent : known) {
    if (allows(extent, address, bytes, write)) return &extent - known.data();
  }
  stray(known, address, bytes, write);
}

inline uint16_t& hint_for(const void* address) {
  return hints[reinterpret_cast<uintptr_t>(address) / 64 % std::size(hints)];
}

[[gnu::noinline]] void search_visible(const void* address, size_t bytes, bool write) {
  hint_for(address) = check_in(visible, address, bytes, write);
}

inline void check_visible(const void* address, size_t bytes, bool write) {
  const size_t hint = hint_for(address);
  if (hint < visible.size() && allows(visible[hint], address, bytes, write)) return;
  search_visible(address, bytes, write);
}

[[gnu::noinline]] void check_host_access(const void* address, size_t bytes) {
  for (const Extent& extent : extents()) {
    if (holds(extent, address, bytes)) fault("the host touches device memory");
  }
}

// This runs for every load and store. Its slow paths are tail calls, so that it saves no registers.
[[gnu::always_inline]] inline void on_access(const void* address, size_t bytes, bool write) {
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  if (!on_a_stack(frame)) return check_host_access(address, bytes);
  if ((reinterpret_cast<uintptr_t>(address) ^ frame) < kStackBytes) return;
  if (is_shared(address)) return check_shared(offset_in(fastctr_shared, address), bytes, write);
  if (!write && address >= __ehdr_start && address < _edata) return;
  check_visible(address, bytes, write);
}

}  // namespace

std::vector<Extent>& extents() {
  thread_local std::vector<Extent> own;
  return own;
}

void begin_launch(size_t shared_bytes, const void* closure, size_t closure_bytes, bool find_races) {
  shared_size = shared_bytes, tracking = find_races, global_atomics = false;
  visible = extents();
  visible.push_back({nullptr, static_cast<char*>(const_cast<void*>(closure)), closure_bytes, 0, 0, false});
}

void begin_block() {
  std::memset(fastctr_shared, kPoison, shared_size);
  note_block_barrier();
  if (used_pipelines) {
    for (Pipeline& pipeline : pipelines) pipeline.copies.clear();
  }
  used_pipelines = false;
}

bool used_global_atomics() { return global_atomics; }
void note_block_barrier() { block_synced = clock += kTick; }

// Each of `lanes` is then ordered after the others, and after all that any of them was ordered after.
void note_warp_barrier(int warp, unsigned lanes) {
  clock += kTick;
  if (lanes == ~0u) {
    warp_synced[warp] = clock;
    return;
  }
  Stamp(*synced)[kWarp] = lanes_synced + warp * kWarp;
  for (int other = 0; other < kWarp; ++other) {
    Stamp latest = lanes >> other & 1 ? clock : 0;
    for (unsigned rest = lanes; rest; rest &= rest - 1) {
      latest = std::max(latest, synced[std::countr_zero(rest)][other]);
    }
    for (unsigned rest = lanes; rest; rest &= rest - 1) synced[std::countr_zero(rest)][other] = latest;
  }
}

bool is_shared(const void* address) { return offset_in(fastctr_shared, address) < kMaxShared; }

void check_aligned(const char* what, const void* address, size_t bytes) {
  if (const size_t excess = reinterpret_cast<uintptr_t>(address) % bytes) {
    fault("misaligned %s: %zu bytes past a multiple of %zu", what, excess, bytes);
  }
}

void check_access(const void* address, size_t bytes, bool write) {
  if (is_shared(address)) return check_shared(offset_in(fastctr_shared, address), bytes, write);
  check_visible(address, bytes, write);
}

void check_global(const void* address, size_t bytes, bool write) {
  check_in(extents(), address, bytes, write);
}

// In shared memory an atomic counts as a read: it races with plain writes, and not with other atomics.
void check_atomic(void* address, size_t bytes) {
  check_aligned("atomic", address, bytes);
  check_access(address, bytes, !is_shared(address));
  global_atomics |= !is_shared(address);
}

void copy_async(void* shared, const void* global, size_t bytes, size_t zeros) {
  if ((bytes != 4 && bytes != 8 && bytes != 16) || zeros > bytes) fault("an async copy of %zu bytes", bytes);
  if (!is_shared(shared)) fault("out of bounds: an async copy to other than shared memory");
  check_aligned("async copy", shared, bytes);
  check_aligned("async copy", global, bytes);
  check_access(shared, bytes, true);
  if (zeros < bytes) check_visible(global, bytes - zeros, false);
  Pipeline& pipeline = pipelines[actor];
  Copy& copy = pipeline.copies.emplace_back(Copy{shared, {}, bytes, pipeline.committed});
  std::copy_n(static_cast<const unsigned char*>(global), bytes - zeros, copy.data);
  std::memset(shared, kPoison, bytes);
  used_pipelines = true;
}

void commit_copies() { ++pipelines[actor].committed; }

void wait_for_copies(size_t batches_left) {
  auto& [copies, committed] = pipelines[actor];
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->batch + batches_left < committed; ++copy) {
    check_access(copy->to, copy->bytes, true);
    std::memcpy(copy->to, copy->data, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace simt

#define SIMT_CALLBACKS(bytes)                                                        \
  void __tsan_read##bytes(void* address) { simt::on_access(address, bytes, false); } \
  void __tsan_write##bytes(void* address) { simt::on_access(address, bytes, true); }

// Launchers are instrumented too, and their static variables are guarded by atomics.
#define SIMT_ATOMICS(bits)                                                               \
  uint##bits##_t __tsan_atomic##bits##_load(const uint##bits##_t* address, int) {        \
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);                                   \
  }                                                                                      \
  void __tsan_atomic##bits##_store(uint##bits##_t* address, uint##bits##_t value, int) { \
    __atomic_store_n(address, value, __ATOMIC_SEQ_CST);                                  \
  }

extern "C" {

SIMT_CALLBACKS(1)
SIMT_CALLBACKS(2)
SIMT_CALLBACKS(4)
SIMT_CALLBACKS(8)
SIMT_CALLBACKS(16)
SIMT_ATOMICS(8)
SIMT_ATOMICS(32)
SIMT_ATOMICS(64)

void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_read_range(void* address, size_t bytes) { simt::on_access(address, bytes, false); }
void __tsan_write_range(void* address, size_t bytes) { simt::on_access(address, bytes, true); }

struct TypeMismatch {
  const char* file;
  uint32_t line, column;
  const void* type;
  unsigned char log_alignment;
};

void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* mismatch, void* address) {
  simt::check_aligned("access", address, size_t{1} << mismatch->log_alignment);
}

void __ubsan_handle_out_of_bounds_abort(void*, intptr_t index) {
  simt::fault("out of bounds: index %td of an array", index);
}

}  // extern "C"
