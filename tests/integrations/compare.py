import sys

import torch
from torch.testing import assert_close

import fastctr
from benchmarks.peer_models import EXAMPLES, Size
from fastctr.integrations._accelerate import swap_of

SMALL = Size()


def build(name, size=SMALL):
    """The same example at each call. Peers start some weights at zero or near it, which would hide errors."""
    torch.manual_seed(0)
    example = EXAMPLES[name](size)
    example.model.to(torch.get_default_dtype())
    for parameter in example.model.parameters():
        if parameter.requires_grad:
            torch.nn.init.uniform_(parameter, -0.5, 0.5)
    return example


def twins(name, size=SMALL):
    plain, fast = build(name, size), build(name, size)
    assert fastctr.accelerate(fast.model) is fast.model
    return plain, fast


def swapped(model):
    return {name: swap for name, module in model.named_modules() if (swap := swap_of(module))}


def output(example, model=None):
    torch.manual_seed(1)  # dropout draws the same numbers before and after
    return (example.model if model is None else model)(*example.inputs)


def leaves(example):
    return [t for t in (*example.model.parameters(), *example.inputs) if getattr(t, "requires_grad", False)]


def gradients(example, model=None):
    torch.manual_seed(1)
    loss = example.loss(example.model if model is None else model)
    return torch.autograd.grad(loss, leaves(example), allow_unused=True)


def gradients_of(result, example):
    """Those of the result's sum, in one vector. Unlike a peer's loss, this takes any batch and dtype."""
    result = result["y_pred"] if isinstance(result, dict) else result
    found = torch.autograd.grad(result.sum(), leaves(example), materialize_grads=True)
    return torch.cat([grad.flatten() for grad in found])


def assert_same(plain, fast, **tolerances):
    assert_close(output(fast), output(plain), **tolerances)
    assert_close(gradients(fast), gradients(plain), **tolerances)


def functions_run(call):
    """The code objects that a call enters."""
    entered, previous = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, arg: entered.add(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(previous)
    return entered


def runs_ours(example, model=None):
    """Whether every swapped method runs in our version, and none in the peer's."""
    model = example.model if model is None else model
    entered = functions_run(lambda: output(example, model))
    return bool(swapped(model)) and all(
        swap.replacement.__code__ in entered
        and getattr(model.get_submodule(name), swap.method).__wrapped__.__code__ not in entered
        for name, swap in swapped(model).items()
    )
