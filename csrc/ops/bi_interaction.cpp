#include "api/bi_interaction.h"

#include "ops/op.h"

namespace fastctr {
namespace {

BiInteraction describe(Op& op, const Tensor& x) {
  const Input data = op.input("x", x, "BFD");
  return {op.dtype(), op['B'], op['F'], op['D'], data};
}

Tensors forward(const Tensor& x) {
  Op op("bi_interaction", "x", x);
  op.run(BiInteractionForward{describe(op, x), op.output("BD")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensors& /*saved*/, const Wanted& /*wanted*/) {
  Op op("bi_interaction_backward", "x", x);
  op.run(BiInteractionBackward{describe(op, x), op.input("grad", grad, "BD"), op.output("BFD")});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("bi_interaction", "Tensor x", forward, backward)

}  // namespace fastctr
