// planted.cu's copy kernel behind a real binding, to show that a call's tensors become the device's memory.
#include "ops/op.h"
#include "simt.h"

extern "C" const char* run(const char* name, const cudaLaunchConfig_t* config, int opt_in, const float* in,
                           float* out, int flaw);

namespace fastctr {
namespace {

// Copies the first `count` elements of x, or of fresh scratch memory.
Tensors copy(const Tensor& x, int64_t count, int64_t flaw, bool from_scratch) {
  Op op("copy", "x", x);
  const float* in = op.input("x", x, "BD").sample<float>(0);
  float* out = op.output("BD").sample<float>(0);
  const cudaLaunchConfig_t config{1, unsigned(count), count * sizeof(float),
                                  static_cast<cudaStream_t>(op.stream())};
  const char* complaint = ::run("copy", &config, 0, from_scratch ? op.scratch<float>(count) : in, out, flaw);
  if (complaint) op.fail(complaint);
  return op.outputs();
}

}  // namespace

STABLE_TORCH_LIBRARY(planted, library) {
  library.def("copy(Tensor x, int count, int flaw, bool from_scratch) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(planted, CPU, library) { library.impl("copy", TORCH_BOX(&copy)); }

}  // namespace fastctr
