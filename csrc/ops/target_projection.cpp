#include "api/target_projection.h"

#include "ops/op.h"

namespace fastctr {
namespace {

TargetProjection describe(Op& op, const Tensor& query, const Tensor& keys, const Tensor& weight,
                          const std::optional<Tensor>& bias) {
  const Input target = op.input("query", query, "BE"), history = op.input("keys", keys, "BTE");
  if (op['E'] == 0) op.fail("query must have at least one feature");
  op.set('K', 4 * op['E']);
  const void* w = op.parameter("weight", weight, "HK");
  const void* b = bias ? op.parameter("bias", *bias, "H") : nullptr;
  return {op.dtype(), op['B'], op['T'], op['E'], op['H'], target, history, w, b};
}

Tensors forward(const Tensor& query, const Tensor& keys, const Tensor& weight,
                const std::optional<Tensor>& bias, bool tf32) {
  Op op("target_projection", "query", query, tf32);
  op.run(TargetProjectionForward{describe(op, query, keys, weight, bias), op.output("BTH")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& query, const Tensor& keys, const Tensor& weight,
                 const std::optional<Tensor>& bias, bool tf32, const Tensors& /*saved*/,
                 const Wanted& wanted) {
  Op op("target_projection_backward", "query", query, tf32);
  op.require_count("wanted", wanted.size(), 3 + bias.has_value());
  op.run(TargetProjectionBackward{describe(op, query, keys, weight, bias), op.input("grad", grad, "BTH"),
                                  op.output_if(wanted[0], "BE"), op.output_if(wanted[1], "BTE"),
                                  op.output_if(wanted[2], "HK").data,
                                  op.output_if(bias && wanted[3], "H").data});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("target_projection", "Tensor query, Tensor keys, Tensor weight, Tensor? bias, bool tf32",
                 forward, backward)

}  // namespace fastctr
