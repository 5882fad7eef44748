"""One call of an op: its arguments, as named tensors, and the gradients that come back to it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fastctr._catalog import Row

# How far a ReLU input stays from zero, as a share of its usual size, so that rounding cannot change its sign.
_KINK_MARGIN = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 2e-2}
_MAX_REDRAWS = 200


def _name(path):
    return path[0].key + pytree.keystr(path[1:])


def named_tensors(tree):
    """The tensors in a dict of pytrees, under the names that error messages use: `x`, `weights[0]`."""
    return {
        _name(path): leaf for path, leaf in pytree.tree_leaves_with_path(tree) if isinstance(leaf, Tensor)
    }


def cast(tensor, dtype):
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


@dataclass(frozen=True)
class Case:
    row: Row
    template: dict[str, Any]  # the keyword arguments, whose tensors give way to `inputs`
    inputs: dict[str, Tensor]
    grads: dict[str, Tensor]  # under the names of the results
    batched: frozenset[str]  # the inputs and results whose first axis is the batch

    @property
    def differentiable(self):
        return [name for name, tensor in self.inputs.items() if tensor.is_floating_point()]

    def map(self, change):
        """The case with `change(name, tensor)` for each input and each incoming gradient."""
        inputs, grads = ({n: change(n, t) for n, t in part.items()} for part in (self.inputs, self.grads))
        return replace(self, inputs=inputs, grads=grads)

    def to(self, target):
        if isinstance(target, torch.dtype):
            return self.map(lambda _, tensor: cast(tensor, target))
        return self.map(lambda _, tensor: tensor.to(target))

    def arguments(self, changed=None):
        inputs = self.inputs | (changed or {})
        return pytree.tree_map_with_path(lambda path, leaf: inputs.get(_name(path), leaf), self.template)

    def bind(self, function, names=None):
        """`function` as one from the named inputs, the differentiable ones by default, to a tuple."""
        names = self.differentiable if names is None else names
        leaves, spec = pytree.tree_flatten_with_path(self.arguments())
        leaves = [(names.index(_name(path)) if _name(path) in names else None, leaf) for path, leaf in leaves]

        def bound(*tensors):
            filled = [leaf if place is None else tensors[place] for place, leaf in leaves]
            result = function(**pytree.tree_unflatten(filled, spec))
            return result if isinstance(result, tuple) else (result,)

        return bound

    def leaves(self, wanted=None):
        """The differentiable inputs, of which the wanted ones, all by default, require a gradient."""
        names = self.differentiable
        return tuple(
            self.inputs[name].detach().requires_grad_(wanted is None or name in wanted) for name in names
        )

    def run(self, function, wanted=None, **options):
        return self.run_bound(self.bind(function), wanted, **options)

    def run_bound(self, bound, wanted=None, **options):
        """The results and the wanted gradients, by name. `options` go to `torch.autograd.grad`."""
        leaves = self.leaves(wanted)
        results = bound(*leaves)
        found = dict(zip(self.grads, results, strict=True))
        chosen = {name: t for name, t in zip(self.differentiable, leaves, strict=True) if t.requires_grad}
        if chosen:
            reached = [name for name in self.grads if found[name].requires_grad]  # a second result may not be
            outputs, incoming = ([part[name] for name in reached] for part in (found, self.grads))
            grads = torch.autograd.grad(outputs, list(chosen.values()), incoming, **options)
            found |= {f"grad of {name}": grad.to_dense() for name, grad in zip(chosen, grads, strict=True)}
        return {name: tensor.detach() for name, tensor in found.items()}


def draw(row, config, dtype=torch.float64, device="cpu", coarsest=None):
    """A random case, with its ReLU inputs clear of zero even when rounded to `coarsest`, else to `dtype`."""

    def sample(batch):
        return {n: cast(t, dtype) for n, t in named_tensors(row.inputs(**config | {"batch": batch})).items()}

    template = pytree.tree_map_only(Tensor, lambda t: cast(t, dtype), row.inputs(**config))
    inputs, other = named_tensors(template), sample(int(config["batch"] == 0))
    batched = frozenset(name for name in inputs if inputs[name].shape != other[name].shape)
    case = Case(row, template, inputs, {}, batched)
    margin = _KINK_MARGIN[coarsest or dtype]
    if row.name == "pairwise_attention" and _too_crowded(config["fields"], config["width"], margin):
        _put_on_a_grid(inputs["x"], inputs["weight"], inputs["bias"])
    else:
        _leave_kinks(case, sample, config["batch"], margin)

    results = named_tensors({"result": row.reference(**case.map(_one_sample(batched)).arguments())})
    grads = {name: torch.randn(config["batch"], *t.shape[1:]).to(dtype) for name, t in results.items()}
    return replace(case, grads=grads, batched=batched | set(grads)).to(device)


def _one_sample(batched):
    return lambda name, tensor: cast(tensor[:1] if name in batched else tensor, torch.float32)


class _ReluInputs(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.relu, Tensor.relu, torch.nn.functional.relu):
            self.seen.append(args[0])
        return function(*args, **kwargs or {})


def _relu_inputs(case, samples):
    with _ReluInputs() as mode:
        case.row.reference(**case.arguments(samples))
    return mode.seen


def _too_crowded(fields, units, margin):
    """Whether redrawing a pair's fields is slow, or brings about as many inputs near zero as it clears."""
    return fields > 64 or fields * units * margin > 0.25


def _put_on_a_grid(x, weight, bias):
    """Makes each W (x_i * x_j) + bias an odd multiple of one step, which no dtype rounds across zero.

    x and W keep four bits, so that a product of two is exact even in bfloat16.
    """

    def snap(tensor, step, most):
        tensor.copy_((2 * (tensor.double() / step / 2).floor() + 1).clamp(-most, most) * step)

    step = 2.0 ** -(2 + weight.shape[1].bit_length() // 2)
    snap(x, 1 / 4, 15)
    snap(weight, step, 15)
    snap(bias.mul_(4 * step), step / 32, 255)


def _leave_kinks(case, sample, batch, margin):
    """Redraws, in place, just those elements of a sample on which a ReLU input near zero depends."""
    if batch == 0 or not _relu_inputs(case.map(_one_sample(case.batched)), {}):
        return
    exact = case.to(torch.float64)
    names = [name for name in case.differentiable if name in case.batched]
    pool = {name: cast(t, torch.float64) for name, t in sample(16).items() if name in case.batched}
    limits = [margin * z.square().mean(0).sqrt() for z in _relu_inputs(exact, pool)]
    rows = torch.arange(batch)
    for _ in range(_MAX_REDRAWS):
        samples = {name: cast(case.inputs[name][rows], torch.float64) for name in pool}
        leaves = [samples[name].requires_grad_() for name in names]
        near = [
            z[z.abs() < limit].abs() for z, limit in zip(_relu_inputs(exact, samples), limits, strict=True)
        ]
        grads = torch.autograd.grad(torch.cat(near).sum(), leaves, materialize_grads=True)
        causes = [grad != 0 for grad in grads]
        fresh = sample(len(rows))
        for name, cause in zip(names, causes, strict=True):
            case.inputs[name][rows] = torch.where(cause, fresh[name], case.inputs[name][rows])
        rows = rows[torch.cat([cause.flatten(1) for cause in causes], 1).any(1)]
        if len(rows) == 0:
            return
    raise RuntimeError(f"{case.row.name} has too many ReLU inputs at this shape to keep them all from zero")
