// What the sanitizer build checks beyond the sanitizers' own work. In any other build all of it is free.
#pragma once

#include <cstdint>

#ifdef FASTCTR_SANITIZE
#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <cstdlib>
#endif

namespace fastctr::cpu {

#ifdef FASTCTR_SANITIZE

[[noreturn, gnu::cold]] inline void fail_assertion(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
  std::abort();
}

// A precondition of a helper. It aborts, since a kernel's threads must not throw.
#define FASTCTR_ASSERT(condition) \
  ((condition) ? void() : ::fastctr::cpu::fail_assertion(__FILE__, __LINE__, #condition))

// AddressSanitizer knows only the ends of an allocation. Arrays that share one have this many bytes between
// them, which `poison` makes an error to touch until the allocation is freed.
inline constexpr int64_t kGapBytes = 64;

template <class T>
void poison(const T* begin, const T* end) {
  ASAN_POISON_MEMORY_REGION(begin, (end - begin) * sizeof(T));
}

#else

#define FASTCTR_ASSERT(condition) void(sizeof(bool(condition)))

inline constexpr int64_t kGapBytes = 0;

template <class T>
void poison(const T*, const T*) {}

#endif

}  // namespace fastctr::cpu
