#include "api/cross.h"

#include "ops/op.h"

namespace fastctr {
namespace {

Cross describe(Op& op, const Tensor& x, const Tensor& weights, const Tensor& biases) {
  const Input features = op.input("x", x, "BN");
  const void *w = op.parameter("weights", weights, "LN"), *b = op.parameter("biases", biases, "LN");
  if (op['L'] == 0) op.fail("weights must have at least one layer, got none");
  return {op.dtype(), op['B'], op['N'], op['L'], features, w, b};
}

Tensors forward(const Tensor& x, const Tensor& weights, const Tensor& biases) {
  Op op("cross", "x", x);
  op.run(CrossForward{describe(op, x, weights, biases), op.output("BN")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensor& weights, const Tensor& biases,
                 const Tensors& /*saved*/, const Wanted& wanted) {
  Op op("cross_backward", "x", x);
  op.require_count("wanted", wanted.size(), 3);
  op.run(CrossBackward{describe(op, x, weights, biases), op.input("grad", grad, "BN"),
                       op.output_if(wanted[0], "BN"), op.output_if(wanted[1], "LN").data,
                       op.output_if(wanted[2], "LN").data});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("cross", "Tensor x, Tensor weights, Tensor biases", forward, backward)

}  // namespace fastctr
