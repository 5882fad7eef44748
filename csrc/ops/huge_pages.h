// Advice to the operating system about a large block of memory, which is best given before its first use.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastctr {

// A large tensor usually comes fresh from the operating system, and faulting it in 4 KB at a time can cost
// more than the kernel that fills it. In a table, each scattered row would also miss the TLB. NumPy gives the
// same advice from the same size.
inline void prefer_huge_pages([[maybe_unused]] std::uintptr_t address, [[maybe_unused]] std::int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  if (bytes < std::int64_t{2 * kHugePage}) return;
  const std::uintptr_t begin = (address + kHugePage - 1) & -kHugePage, end = (address + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastctr
