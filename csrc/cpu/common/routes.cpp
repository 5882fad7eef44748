#include "cpu/common/routes.h"

#include <bitset>
#include <iterator>

namespace fastctr::cpu {
namespace {

#define FASTCTR_NAME(op, name) #op "." #name,
constexpr const char* kNames[] = {FASTCTR_CPU_ROUTES(FASTCTR_NAME)};

thread_local std::bitset<std::size(kNames)> taken;

}  // namespace

Route take(Route route) {
  taken.set(static_cast<size_t>(route));
  return route;
}

std::vector<std::string> routes() { return {std::begin(kNames), std::end(kNames)}; }

std::vector<std::string> routes_taken() {
  std::vector<std::string> names;
  for (size_t route = 0; route < taken.size(); ++route) {
    if (taken[route]) names.emplace_back(kNames[route]);
  }
  taken.reset();
  return names;
}

}  // namespace fastctr::cpu
