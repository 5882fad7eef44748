// The attention weights are both saved and a result. Their gradient, if there is one, follows them in
// `saved`.
#include "api/pairwise_attention.h"

#include "ops/op.h"

namespace fastctr {
namespace {

PairwiseAttention describe(Op& op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                           const Tensor& projection, const std::optional<Tensor>& scale) {
  const Input fields = op.input("x", x, "BFD");
  op.set('P', op['F'] * (op['F'] - 1) / 2);
  const void *w = op.parameter("weight", weight, "AD"), *b = op.parameter("bias", bias, "A");
  const void* h = op.parameter("projection", projection, "A");
  if (weight.numel() == 0) op.fail("weight must not be empty");
  return {op.dtype(), op['B'], op['F'], op['D'], op['A'],
          fields,     w,       b,       h,       scale ? op.input("scale", *scale, "BP") : Input{}};
}

Tensors forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& projection,
                const std::optional<Tensor>& scale, bool tf32) {
  Op op("pairwise_attention", "x", x, tf32);
  op.run(PairwiseAttentionForward{describe(op, x, weight, bias, projection, scale), op.output("BD"),
                                  op.output("BP")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensor& weight, const Tensor& bias,
                 const Tensor& projection, const std::optional<Tensor>& scale, bool tf32,
                 const Tensors& saved, const Wanted& wanted) {
  Op op("pairwise_attention_backward", "x", x, tf32);
  if (saved.size() != 2) op.require_count("saved", saved.size(), 1);
  op.require_count("wanted", wanted.size(), 4 + scale.has_value());
  op.run(PairwiseAttentionBackward{
      describe(op, x, weight, bias, projection, scale), op.input("saved", saved[0], "BP"),
      op.input("grad", grad, "BD"), saved.size() == 2 ? op.input("saved", saved[1], "BP") : Input{},
      op.output_if(wanted[0], "BFD"), op.output_if(wanted[1], "AD").data, op.output_if(wanted[2], "A").data,
      op.output_if(wanted[3], "A").data, op.output_if(scale && wanted[4], "BP")});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("pairwise_attention",
                 "Tensor x, Tensor weight, Tensor bias, Tensor projection, Tensor? scale, bool tf32", forward,
                 backward)

}  // namespace fastctr
