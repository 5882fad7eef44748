#include "api/pairwise_inner.h"

#include "ops/op.h"

namespace fastctr {
namespace {

PairwiseInner describe(Op& op, const Tensor& x, bool diagonal) {
  const Input data = op.input("x", x, "BFD");
  op.set('P', op['F'] * (op['F'] + (diagonal ? 1 : -1)) / 2);
  return {op.dtype(), op['B'], op['F'], op['D'], diagonal, data};
}

Tensors forward(const Tensor& x, bool diagonal, bool tf32) {
  Op op("pairwise_inner", "x", x, tf32);
  op.run(PairwiseInnerForward{describe(op, x, diagonal), op.output("BP")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, bool diagonal, bool tf32, const Tensors& /*saved*/,
                 const Wanted& /*wanted*/) {
  Op op("pairwise_inner_backward", "x", x, tf32);
  op.run(PairwiseInnerBackward{describe(op, x, diagonal), op.input("grad", grad, "BP"), op.output("BFD")});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("pairwise_inner", "Tensor x, bool diagonal, bool tf32", forward, backward)

}  // namespace fastctr
