// Without `hidden`, the layer is over x and x, which the kernels do in half the operations.
#include "api/cin.h"
#include "ops/op.h"

namespace fastctr {
namespace {

using Optional = std::optional<Tensor>;

CinLayer describe(Op& op, const Optional& hidden, const Tensor& x, const Tensor& weight) {
  const Input fields = op.input("x", x, "BFD");
  if (!hidden) op.set('K', op['F']);
  const Input maps = hidden ? op.input("hidden", *hidden, "BKD") : Input{};
  const void* w = op.parameter("weight", weight, "HKF");
  if (weight.numel() == 0) op.fail("weight must not be empty");
  return {op.dtype(), op['B'], op['K'], op['F'], op['D'], op['H'], /*relu=*/false, maps, fields, w};
}

Tensors forward(const Optional& hidden, const Tensor& x, const Tensor& weight, const Optional& bias,
                bool tf32) {
  Op op("cin_layer", "x", x, tf32);
  op.run(CinLayerForward{describe(op, hidden, x, weight), bias ? op.parameter("bias", *bias, "H") : nullptr,
                         op.output("BHD")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Optional& hidden, const Tensor& x, const Tensor& weight,
                 const Optional& bias, bool tf32, const Tensors& /*saved*/, const Wanted& wanted) {
  Op op("cin_layer_backward", "x", x, tf32);
  op.require_count("wanted", wanted.size(), 2 + hidden.has_value() + bias.has_value());
  auto next = wanted.begin();
  CinLayerBackward call{describe(op, hidden, x, weight)};
  call.grad_maps = op.input("grad", grad, "BHD");
  call.grad_hidden = op.output_if(hidden && *next++, "BKD");
  call.grad_x = op.output_if(*next++, "BFD");
  call.grad_weight = op.output_if(*next++, "HKF").data;
  call.grad_bias = op.output_if(bias && *next++, "H").data;
  op.run(call);
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("cin_layer", "Tensor? hidden, Tensor x, Tensor weight, Tensor? bias, bool tf32", forward,
                 backward)

}  // namespace fastctr
