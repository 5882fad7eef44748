// The update of fastctr.training.LazyAdam. It is no layer: it has no backward.
#include "api/lazy_adam.h"

#include "ops/op.h"
#include "ops/sort.h"

namespace fastctr {
namespace {

void lazy_adam(const Tensor& table, const Tensor& mean, const Tensor& square, const Tensor& rows,
               const Tensor& grad, const Tensor& step, double lr, double beta1, double beta2, double eps) {
  Op op("lazy_adam_", "table", table);
  const Output weights = op.in_place("table", table, "VW");
  const Output means = op.in_place("mean", mean, "VW", Op::wide_numbers);
  const Output squares = op.in_place("square", square, "VW", Op::wide_numbers);
  const auto indices = [&](const Tensor& tensor) {
    return static_cast<const int64_t*>(op.parameter("rows", tensor, "N", Op::indices));
  };
  const int64_t* listed = indices(rows);
  const Input gradients = op.input("grad", grad, "NW");
  if (step.numel() != 1 || step.scalar_type() != torch::headeronly::ScalarType::Float ||
      step.is_cpu() != table.is_cpu() || step.get_device_index() != table.get_device_index()) {
    op.fail("step must be one float32 on the device of table");
  }
  const Tensors sorted = kOnHost ? Tensors{} : sort_indices(op, rows);
  op.run(LazyAdam{op.dtype(), op['V'], op['W'], op['N'], weights, means, squares,
                  kOnHost ? listed : indices(sorted[1]), kOnHost ? nullptr : indices(sorted[0]), gradients,
                  static_cast<const float*>(step.const_data_ptr()), lr, beta1, beta2, eps});
}

}  // namespace

#ifdef FASTCTR_SCHEMAS
STABLE_TORCH_LIBRARY_FRAGMENT(fastctr, library) {
  library.def(
      "lazy_adam_(Tensor(a!) table, Tensor(b!) mean, Tensor(c!) square, Tensor rows, Tensor grad, "
      "Tensor step, float lr, float beta1, float beta2, float eps) -> ()");
}
#endif

STABLE_TORCH_LIBRARY_IMPL(fastctr, FASTCTR_KEY, library) {
  library.impl("lazy_adam_", TORCH_BOX(&lazy_adam));
}

}  // namespace fastctr
