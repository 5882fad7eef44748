// With `weight` and `bias`, the forward also gives the batch's statistics.
#include "api/norm_relu_dropout.h"

#include "ops/op.h"

#ifdef FASTCTR_SCHEMAS

namespace fastctr {
namespace {

using Optional = std::optional<Tensor>;

NormReluDropout describe(Op& op, const Tensor& x, const Optional& weight, const Optional& bias, double eps,
                         double rate, int64_t seed) {
  if (size_of(op.dtype()) == 2) op.fail("x must be float32 or float64");
  if (weight.has_value() != bias.has_value()) op.fail("weight and bias go together");
  if (!(rate >= 0 && rate < 1)) op.fail("rate must be at least 0 and below 1");
  const Input features = op.input("x", x, "BN");
  op.set('T', 2);
  return {op.dtype(),
          op['B'],
          op['N'],
          features,
          weight ? op.parameter("weight", *weight, "N") : nullptr,
          bias ? op.parameter("bias", *bias, "N") : nullptr,
          eps,
          rate,
          static_cast<uint32_t>(seed)};
}

Tensors forward(const Tensor& x, const Optional& weight, const Optional& bias, double eps, double rate,
                int64_t seed) {
  Op op("norm_relu_dropout", "x", x);
  op.run(NormReluDropoutForward{describe(op, x, weight, bias, eps, rate, seed), op.output("BN"),
                                op.output_if(weight.has_value(), "TN").data});
  return op.outputs();
}

// An MLP wants all three gradients, so the kernel always forms them.
Tensors backward(const Tensor& grad, const Tensor& x, const Optional& weight, const Optional& bias,
                 double eps, double rate, int64_t seed, const Tensors& saved, const Wanted& wanted) {
  Op op("norm_relu_dropout_backward", "x", x);
  op.require_count("saved", saved.size(), weight ? 1 : 0);
  op.require_count("wanted", wanted.size(), weight ? 3 : 1);
  op.run(NormReluDropoutBackward{describe(op, x, weight, bias, eps, rate, seed), op.input("grad", grad, "BN"),
                                 weight ? op.parameter("saved", saved[0], "TN") : nullptr, op.output("BN"),
                                 op.output_if(weight.has_value(), "N").data,
                                 op.output_if(weight.has_value(), "N").data});
  return op.outputs(wanted);
}

}  // namespace

FASTCTR_REGISTER("norm_relu_dropout",
                 "Tensor x, Tensor? weight, Tensor? bias, float eps, float rate, int seed", forward, backward)

}  // namespace fastctr

#endif
