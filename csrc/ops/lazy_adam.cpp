// The update of fastctr.training.LazyAdam. It is no layer: it has no backward, and only a CPU kernel.
#include "api/lazy_adam.h"

#include "ops/op.h"

#ifdef FASTCTR_SCHEMAS

namespace fastctr {
namespace {

void lazy_adam(const Tensor& table, const Tensor& mean, const Tensor& square, const Tensor& rows,
               const Tensor& grad, double step_size, double beta1, double beta2, double root_scale,
               double eps) {
  Op op("lazy_adam_", "table", table);
  const auto updated = [&](const char* name, const Tensor& tensor, Op::Kind kind) {
    if (!tensor.is_contiguous()) op.fail(name + std::string(" must be contiguous"));
    op.parameter(name, tensor, "VW", kind);
    return Output{tensor.mutable_data_ptr(), op['W']};
  };
  const Output weights = updated("table", table, Op::numbers);
  const Output means = updated("mean", mean, Op::wide_numbers);
  const Output squares = updated("square", square, Op::wide_numbers);
  const auto* listed = static_cast<const int64_t*>(op.parameter("rows", rows, "N", Op::indices));
  op.run(LazyAdam{op.dtype(), op['V'], op['W'], op['N'], weights, means, squares, listed,
                  op.input("grad", grad, "NW"), step_size, beta1, beta2, root_scale, eps});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastctr, library) {
  library.def(
      "lazy_adam_(Tensor(a!) table, Tensor(b!) mean, Tensor(c!) square, Tensor rows, Tensor grad, "
      "float step_size, float beta1, float beta2, float root_scale, float eps) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastctr, CPU, library) { library.impl("lazy_adam_", TORCH_BOX(&lazy_adam)); }

}  // namespace fastctr

#endif
