#include "cpu/common/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace fastctr::cpu {
namespace {

Isa best_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with both also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
#ifdef FASTCTR_AVX512_ON_AVX2
  return Isa::avx512;
#endif
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

std::atomic<Isa> active{best_isa()};

}  // namespace

Isa active_isa() { return active.load(std::memory_order_relaxed); }

std::string isa_name() { return built_isas()[static_cast<size_t>(active_isa())]; }

std::vector<std::string> built_isas() {
#ifdef __x86_64__
  return {"baseline", "avx2", "avx512"};
#else
  return {"baseline"};
#endif
}

std::vector<std::string> usable_isas() {
  auto names = built_isas();
  names.resize(static_cast<size_t>(best_isa()) + 1);
  return names;
}

void set_isa(const std::string& name) {
  const auto names = usable_isas();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("this processor cannot run " + name);
  active = static_cast<Isa>(found - names.begin());
}

}  // namespace fastctr::cpu
