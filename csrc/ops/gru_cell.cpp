// With `save`, the forward also gives what the backward needs.
#include "api/gru_cell.h"

#include "ops/op.h"

#ifdef FASTCTR_SCHEMAS

namespace fastctr {
namespace {

GruCell describe(Op& op, const Tensor& x, const Tensor& h, const Tensor& weight_x, const Tensor& weight_h,
                 const Tensor& bias_x, const Tensor& bias_h) {
  if (size_of(op.dtype()) == 2) op.fail("x must be float32 or float64");
  const Input inputs = op.input("x", x, "BN"), states = op.input("h", h, "BN");
  op.set('G', 3 * op['N']);
  return {op.dtype(),
          op['B'],
          op['N'],
          inputs,
          states,
          op.parameter("weight_x", weight_x, "GN"),
          op.parameter("weight_h", weight_h, "GN"),
          op.parameter("bias_x", bias_x, "G"),
          op.parameter("bias_h", bias_h, "G")};
}

Tensors forward(const Tensor& x, const Tensor& h, const Tensor& weight_x, const Tensor& weight_h,
                const Tensor& bias_x, const Tensor& bias_h, bool save) {
  Op op("gru_cell", "x", x);
  GruCellForward call{describe(op, x, h, weight_x, weight_h, bias_x, bias_h), op.output("BN"), {}};
  for (Output& saved : call.saved) saved = op.output_if(save, "BN");
  op.run(call);
  return op.outputs();
}

// A model wants all the gradients, so the kernel always forms them.
Tensors backward(const Tensor& grad, const Tensor& x, const Tensor& h, const Tensor& weight_x,
                 const Tensor& weight_h, const Tensor& bias_x, const Tensor& bias_h, bool /*save*/,
                 const Tensors& saved, const Wanted& wanted) {
  Op op("gru_cell_backward", "x", x);
  op.require_count("saved", saved.size(), 4);
  op.require_count("wanted", wanted.size(), 6);
  const auto kept = [&](int index) { return op.input("saved", saved[index], "BN"); };
  op.run(GruCellBackward{describe(op, x, h, weight_x, weight_h, bias_x, bias_h),
                         op.input("grad", grad, "BN"),
                         {kept(0), kept(1), kept(2), kept(3)},
                         op.output("BN"),
                         op.output("BN"),
                         op.output("GN").data,
                         op.output("GN").data,
                         op.output("G").data,
                         op.output("G").data});
  return op.outputs(wanted);
}

}  // namespace

FASTCTR_REGISTER(
    "gru_cell",
    "Tensor x, Tensor h, Tensor weight_x, Tensor weight_h, Tensor bias_x, Tensor bias_h, bool save", forward,
    backward)

}  // namespace fastctr

#endif
