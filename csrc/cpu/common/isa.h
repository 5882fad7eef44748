// Which instruction set the CPU kernels run on. The best usable one is the default.
#pragma once

#include <string>
#include <vector>

namespace fastctr::cpu {

enum class Isa { baseline, avx2, avx512 };

Isa active_isa();
std::string isa_name();
std::vector<std::string> built_isas();
std::vector<std::string> usable_isas();
void set_isa(const std::string& name);

}  // namespace fastctr::cpu
