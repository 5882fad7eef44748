// The forward saves the field sum. Every field has the same gradient, so the backward returns it once, as
// [B,1,D], and autograd sees it expanded, as it does for torch.sum.
#include "api/outer_projection.h"

#include "api/cin.h"
#include "ops/op.h"

namespace fastctr {
namespace {

CinLayer quadratic_form(const Op& op, Input sum, const void* weight) {
  return {op.dtype(), op['B'], op['D'], op['D'], 1, op['H'], /*relu=*/false, /*hidden=*/{}, sum, weight};
}

Tensors forward(const Tensor& x, const Tensor& weight, bool tf32) {
  Op op("outer_projection", "x", x, tf32);
  const Input fields = op.input("x", x, "BFD");
  const void* w = op.parameter("weight", weight, "HDD");
  const Output out = op.output("BH"), sum = op.output("BD");
  op.run(FieldSum{op.dtype(), op['B'], op['F'], op['D'], fields, sum});
  op.run(CinLayerForward{quadratic_form(op, sum, w), /*bias=*/nullptr, /*maps=*/{}, out});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensor& weight, bool tf32, const Tensors& saved,
                 const Wanted& wanted) {
  Op op("outer_projection_backward", "x", x, tf32);
  op.require_count("saved", saved.size(), 1);
  op.require_count("wanted", wanted.size(), 2);
  const Input sum = op.input("saved", saved[0], "BD");
  const void* w = op.parameter("weight", weight, "HDD");
  op.set('I', 1);
  CinLayerBackward call{quadratic_form(op, sum, w)};
  call.grad_pooled = op.input("grad", grad, "BH");
  call.grad_x = op.output_if(wanted[0], "BID");
  call.grad_weight = op.output_if(wanted[1], "HDD").data;
  op.run(call);
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("outer_projection", "Tensor x, Tensor weight, bool tf32", forward, backward)

}  // namespace fastctr
