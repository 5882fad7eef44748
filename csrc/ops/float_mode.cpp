// Gives each of torch's intra-op threads the calling thread's floating-point mode, which says whether
// denormals are flushed. A thread inherits that mode when it starts, and torch never sets it again.
#include <torch/csrc/stable/ops.h>

#include <cfenv>

#include "ops/op.h"

#ifdef FASTCTR_SCHEMAS

namespace fastctr {
namespace {

void share_float_mode() {
  std::fenv_t mode;
  std::fegetenv(&mode);
  // With as many tasks as threads, torch hands one to each.
  torch::stable::parallel_for(0, torch::stable::get_num_threads(), 1,
                              [&](int64_t, int64_t) { std::fesetenv(&mode); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastctr, library) { library.def("share_float_mode() -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(fastctr, CompositeExplicitAutograd, library) {
  library.impl("share_float_mode", TORCH_BOX(&share_float_mode));
}

}  // namespace fastctr

#endif
