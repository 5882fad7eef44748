#include "api/pairwise_product.h"

#include <algorithm>

#include "ops/op.h"

namespace fastctr {
namespace {

// By kernel. I is F - 1, the fields that come first in a pair.
constexpr std::string_view kWeightShapes[] = {"", "DD", "IDD", "PDD"};

// With two fields, a matrix for each first field is one for each pair.
PairwiseProduct::Kernel kernel_of(const Op& op, const std::optional<Tensor>& weight) {
  if (!weight) return PairwiseProduct::identity;
  if (weight->dim() <= 2) return PairwiseProduct::shared;
  const int64_t matrices = weight->size(0);
  if (matrices == op['I']) return PairwiseProduct::field;
  if (matrices == op['P']) return PairwiseProduct::pair;
  op.fail("weight must be [P=" + std::to_string(op['P']) + ", D, D], [F-1=" + std::to_string(op['I']) +
          ", D, D] or [D, D], got " + std::to_string(matrices) + " matrices");
}

PairwiseProduct describe(Op& op, const Tensor& x, const std::optional<Tensor>& weight) {
  const Input fields = op.input("x", x, "BFD");
  op.set('I', std::max<int64_t>(op['F'] - 1, 0));
  op.set('P', op['F'] * op['I'] / 2);
  const PairwiseProduct::Kernel kernel = kernel_of(op, weight);
  const void* w = weight ? op.parameter("weight", *weight, kWeightShapes[kernel]) : nullptr;
  return {op.dtype(), op['B'], op['F'], op['D'], kernel, fields, w};
}

Tensors forward(const Tensor& x, const std::optional<Tensor>& weight, bool tf32) {
  Op op("pairwise_product", "x", x, tf32);
  op.run(PairwiseProductForward{describe(op, x, weight), op.output("BPD")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const std::optional<Tensor>& weight, bool tf32,
                 const Tensors& /*saved*/, const Wanted& wanted) {
  Op op("pairwise_product_backward", "x", x, tf32);
  op.require_count("wanted", wanted.size(), 1 + weight.has_value());
  const PairwiseProduct call = describe(op, x, weight);
  op.run(PairwiseProductBackward{call, op.input("grad", grad, "BPD"), op.output_if(wanted[0], "BFD"),
                                 op.output_if(weight && wanted[1], kWeightShapes[call.kernel]).data});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("pairwise_product", "Tensor x, Tensor? weight, bool tf32", forward, backward)

}  // namespace fastctr
