#include "api/factorized_inner.h"

#include "ops/blas.h"
#include "ops/op.h"

namespace fastctr {
namespace {

FactorizedInner describe(Op& op, const Tensor& x, const Tensor& theta, const Blas& blas) {
  const Input fields = op.input("x", x, "BFD");
  const void* factors = op.parameter("theta", theta, "HF");
  return {op.dtype(), op['B'], op['F'], op['D'], op['H'], fields, factors, &blas};
}

Tensors forward(const Tensor& x, const Tensor& theta, bool tf32) {
  Op op("factorized_inner", "x", x, tf32);
  op.run(FactorizedInnerForward{describe(op, x, theta, TorchBlas(x)), op.output("BH")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensor& theta, bool tf32,
                 const Tensors& /*saved*/, const Wanted& wanted) {
  Op op("factorized_inner_backward", "x", x, tf32);
  op.require_count("wanted", wanted.size(), 2);
  op.run(FactorizedInnerBackward{describe(op, x, theta, TorchBlas(x)), op.input("grad", grad, "BH"),
                                 op.output_if(wanted[0], "BFD"), op.output_if(wanted[1], "HF").data});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("factorized_inner", "Tensor x, Tensor theta, bool tf32", forward, backward)

}  // namespace fastctr
