#include "api/graph_propagate.h"

#include "ops/op.h"

namespace fastctr {
namespace {

GraphPropagate describe(Op& op, const Tensor& h, const Tensor& adjacency, const Tensor& w_out,
                        const Tensor& w_in) {
  const Input states = op.input("h", h, "BFD"), edges = op.input("adjacency", adjacency, "BFF");
  const void *send = op.parameter("w_out", w_out, "FDD"), *receive = op.parameter("w_in", w_in, "FDD");
  return {op.dtype(), op['B'], op['F'], op['D'], states, edges, send, receive};
}

Tensors forward(const Tensor& h, const Tensor& adjacency, const Tensor& w_out, const Tensor& w_in,
                bool tf32) {
  Op op("graph_propagate", "h", h, tf32);
  op.run(GraphPropagateForward{describe(op, h, adjacency, w_out, w_in), op.output("BFD")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& h, const Tensor& adjacency, const Tensor& w_out,
                 const Tensor& w_in, bool tf32, const Tensors& /*saved*/, const Wanted& wanted) {
  Op op("graph_propagate_backward", "h", h, tf32);
  op.require_count("wanted", wanted.size(), 4);
  op.run(GraphPropagateBackward{describe(op, h, adjacency, w_out, w_in), op.input("grad", grad, "BFD"),
                                op.output_if(wanted[0], "BFD"), op.output_if(wanted[1], "BFF"),
                                op.output_if(wanted[2], "FDD").data, op.output_if(wanted[3], "FDD").data});
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("graph_propagate", "Tensor h, Tensor adjacency, Tensor w_out, Tensor w_in, bool tf32",
                 forward, backward)

}  // namespace fastctr
