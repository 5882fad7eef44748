#include "api/field_attention.h"

#include <cmath>

#include "ops/op.h"

namespace fastctr {
namespace {

FieldAttention describe(Op& op, const Tensor& qkv, std::optional<double> scale) {
  const Input packed = op.input("qkv", qkv, "BF3HD");
  op.set('N', op['H'] * op['D']);
  return {op.dtype(), op['B'], op['F'], op['H'], op['D'], scale.value_or(1 / std::sqrt(op['D'])), packed};
}

Tensors forward(const Tensor& qkv, std::optional<double> scale, bool tf32) {
  Op op("field_attention", "qkv", qkv, tf32);
  op.run(FieldAttentionForward{describe(op, qkv, scale), op.output("BFN")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& qkv, std::optional<double> scale, bool tf32,
                 const Tensors& /*saved*/, const Wanted& wanted) {
  Op op("field_attention_backward", "qkv", qkv, tf32);
  op.require_count("wanted", wanted.size(), 1);
  const FieldAttentionBackward call{describe(op, qkv, scale), op.input("grad", grad, "BFN"),
                                    op.output_if(wanted[0], "BF3HD")};
  if (wanted[0]) op.run(call);
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("field_attention", "Tensor qkv, float? scale, bool tf32", forward, backward)

}  // namespace fastctr
