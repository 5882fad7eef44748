#include "api/pairwise_bilinear.h"

#include <algorithm>

#include "ops/op.h"

namespace fastctr {
namespace {

// [P], [P,D] or [P,D,D], whichever is nearest.
std::string_view weight_shape(const Tensor& weight) {
  return std::string_view("PDD").substr(0, std::clamp<int64_t>(weight.dim(), 1, 3));
}

PairwiseBilinear describe(Op& op, const Tensor& x, const Tensor& weight) {
  const Input fields = op.input("x", x, "BFD");
  op.set('P', op['F'] * (op['F'] - 1) / 2);
  const void* w = op.parameter("weight", weight, weight_shape(weight));
  return {op.dtype(), op['B'], op['F'], op['D'], static_cast<PairwiseBilinear::Kernel>(weight.dim() - 1),
          fields,     w};
}

Tensors forward(const Tensor& x, const Tensor& weight, bool tf32) {
  Op op("pairwise_bilinear", "x", x, tf32);
  op.run(PairwiseBilinearForward{describe(op, x, weight), op.output("BP")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensor& weight, bool tf32,
                 const Tensors& /*saved*/, const Wanted& wanted) {
  Op op("pairwise_bilinear_backward", "x", x, tf32);
  op.require_count("wanted", wanted.size(), 2);
  op.run(PairwiseBilinearBackward{describe(op, x, weight), op.input("grad", grad, "BP"),
                                  op.output_if(wanted[0], "BFD"),
                                  op.output_if(wanted[1], weight_shape(weight)).data});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("pairwise_bilinear", "Tensor x, Tensor weight, bool tf32", forward, backward)

}  // namespace fastctr
