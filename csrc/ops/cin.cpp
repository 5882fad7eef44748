// The whole CIN stack as one op: a loop over the layer kernels of api/cin.h.
//
// A layer's maps go on to the next layer, into the pooled result, or both. With `split_half` the first half
// does the one and the second half the other, and each half is a kernel call of its own. The forward saves,
// for each layer, the maps that go on; under ReLU it saves them all, for their signs.
#include "api/cin.h"

#include "ops/op.h"

namespace fastctr {
namespace {

// Maps [first, first + count) of a layer, which all go to the same places.
struct Part {
  int64_t first, count;
  bool goes_on;
  std::optional<int64_t> column;  // where they start in the result, if they are pooled
};

struct Layer {
  int64_t in_maps, out_maps, saved_maps;
  const void *weight, *bias;
  std::vector<Part> parts;
};

struct Stack {
  Op& op;
  bool relu;
  Input x;
  std::vector<Layer> layers;

  // Checks the arguments, and sets the axis M to the width of the result.
  Stack(Op& op, const Tensor& fields, const Tensors& weights, const Tensors& biases, bool relu,
        bool split_half)
      : op(op), relu(relu), x(op.input("x", fields, "BFD")) {
    if (weights.empty()) op.fail("weights must have at least one entry, got none");
    if (!biases.empty()) op.require_count("biases", biases.size(), weights.size());
    int64_t in_maps = op['F'], columns = 0;
    for (size_t l = 0; l < weights.size(); ++l) {
      const std::string index = "[" + std::to_string(l) + "]";
      op.forget('H');
      op.set('K', in_maps);
      const void* weight = op.parameter("weights" + index, weights[l], "HKF");
      const void* bias = biases.empty() ? nullptr : op.parameter("biases" + index, biases[l], "H");
      if (weights[l].numel() == 0) op.fail("weights" + index + " must not be empty");

      const int64_t maps = op['H'];
      const bool last = l + 1 == weights.size(), split = split_half && !last;
      if (split && maps % 2) {
        op.fail("weights" + index + " must have an even number of maps to split, got " +
                std::to_string(maps));
      }
      const int64_t onward = last ? 0 : split ? maps / 2 : maps;
      std::vector<Part> parts{{0, maps, !last, columns}};
      if (split) parts = {{0, onward, true, std::nullopt}, {onward, onward, false, columns}};
      columns += parts.back().count;
      layers.push_back({in_maps, maps, relu ? maps : onward, weight, bias, std::move(parts)});
      in_maps = onward;
    }
    op.set('M', columns);
  }

  int64_t weight_offset(const Layer& layer, const Part& part) const {
    return part.first * layer.in_maps * op['F'];
  }

  CinLayer describe(const Layer& layer, const Part& part, Input hidden) const {
    const void* weight = op.skip(layer.weight, weight_offset(layer, part));
    return {op.dtype(), op['B'], layer.in_maps, op['F'], op['D'], part.count, relu, hidden, x, weight};
  }
};

Tensors forward(const Tensor& x, const Tensors& weights, const std::optional<Tensors>& biases, bool relu,
                bool split_half, bool tf32) {
  Op op("cin", "x", x, tf32);
  const Stack stack(op, x, weights, biases.value_or(Tensors{}), relu, split_half);
  const Output result = op.output("BM");
  Input hidden;
  for (const Layer& layer : stack.layers) {
    if (layer.saved_maps) op.set('S', layer.saved_maps);
    const Output maps = op.output_if(layer.saved_maps, "BSD");
    for (const Part& part : layer.parts) {
      op.run(CinLayerForward{stack.describe(layer, part, hidden), op.skip(layer.bias, part.first),
                             relu || part.goes_on ? op.skip(maps, part.first * op['D']) : Output{},
                             part.column ? op.skip(result, *part.column) : Output{}});
    }
    hidden = maps;
  }
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensor& x, const Tensors& weights,
                 const std::optional<Tensors>& biases, bool relu, bool split_half, bool tf32,
                 const Tensors& saved, const Wanted& wanted) {
  Op op("cin_backward", "x", x, tf32);
  const Stack stack(op, x, weights, biases.value_or(Tensors{}), relu, split_half);
  const size_t depth = weights.size();
  op.require_count("saved", saved.size(), relu ? depth : depth - 1);
  op.require_count("wanted", wanted.size(), 1 + depth + (biases ? biases->size() : 0));
  const Input grad_result = op.input("grad", grad, "BM");

  std::vector<Input> maps(depth);
  for (size_t l = 0; l < saved.size(); ++l) {
    op.set('S', stack.layers[l].saved_maps);
    maps[l] = op.input("saved", saved[l], "BSD");
  }

  // Layers below `lowest` have nothing wanted, in them or under them.
  size_t lowest = wanted[0] ? 0 : depth;
  const Output grad_x = op.output_if(wanted[0], "BFD");
  std::vector<void*> grad_parameters(2 * depth);  // the weights', then the biases'
  for (size_t p = 0; p + 1 < wanted.size(); ++p) {
    if (!wanted[1 + p]) continue;
    op.set('H', stack.layers[p % depth].out_maps);
    op.set('K', stack.layers[p % depth].in_maps);
    grad_parameters[p] = op.output(p < depth ? "HKF" : "H").data;
    lowest = std::min(lowest, p % depth);
  }

  std::optional<Tensor> grad_onward;
  bool x_started = false;
  for (size_t l = depth; l-- > lowest;) {
    const Layer& layer = stack.layers[l];
    op.set('K', layer.in_maps);
    const std::optional<Tensor> grad_hidden = l > lowest ? std::optional(op.temporary("BKD")) : std::nullopt;
    for (const Part& part : layer.parts) {
      CinLayerBackward call{stack.describe(layer, part, l > 0 ? maps[l - 1] : Input{})};
      if (relu) call.maps = op.skip(maps[l], part.first * op['D']);
      if (part.goes_on) call.grad_maps = data_of(*grad_onward);
      if (part.column) call.grad_pooled = op.skip(grad_result, *part.column);
      if (grad_hidden) call.grad_hidden = data_of(*grad_hidden);
      call.grad_x = grad_x;
      call.add_to_hidden = part.first > 0;
      call.add_to_x = std::exchange(x_started, true);
      call.grad_weight = op.skip(grad_parameters[l], stack.weight_offset(layer, part));
      call.grad_bias = op.skip(grad_parameters[depth + l], part.first);
      op.run(call);
    }
    grad_onward = grad_hidden;
  }
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER("cin", "Tensor x, Tensor[] weights, Tensor[]? biases, bool relu, bool split_half, bool tf32",
                 forward, backward)

}  // namespace fastctr
