"""First and second order, forward mode and `torch.func`."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fastctr import ops, reference, use_reference
from tests.support.accuracy import assert_agree
from tests.support.case import draw
from tests.support.probes import kernels_called
from tests.support.shapes import each_op, each_option

TINY = {"batch": 2, "fields": 3, "dim": 2, "width": 2, "layers": (2, 2)}
ATOMICS = 1e-12  # CUDA kernels may add in any order


def same_through_op_and_reference(row, case, use):
    """`use(function, *tensors)` gives a sequence of tensors."""
    assert_agree(use(case.bind(row.op), *case.leaves()), use(case.bind(row.reference), *case.leaves()))


def energy(results):
    return sum(result.square().sum() for result in results)


@each_option(TINY)
def test_gradcheck(device, row, config):
    case = draw(row, config, device=device)
    assert torch.autograd.gradcheck(
        case.bind(row.op), case.leaves(), check_forward_ad=True, check_batched_grad=True, nondet_tol=ATOMICS
    )


@each_option(TINY)
def test_gradgradcheck(device, row, config):
    case = draw(row, config, device=device)
    assert torch.autograd.gradgradcheck(
        case.bind(row.op), case.leaves(), check_fwd_over_rev=True, fast_mode=True, nondet_tol=ATOMICS
    )


@each_op()
def test_both_directions_run_on_the_kernels(device, row, config):
    case = draw(row, config, device=device)
    with kernels_called() as names:
        case.run(row.op)
    assert names == {row.name, f"{row.name}_backward"}


@each_op()
def test_only_wanted_gradients_are_computed(device, row, config):
    counts = []

    class CountGradients(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.name() == f"fastctr::{row.name}_backward":
                counts.append(len(result))
            return result

    case = draw(row, config, device=device)
    with CountGradients():
        for name in case.differentiable:
            case.run(row.op, [name])
    assert counts == [1] * len(case.differentiable)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@each_op()
def test_inference_builds_no_graph(device, row, config, mode):
    case = draw(row, config, device=device)
    leaves = case.leaves()
    with mode():
        results = case.bind(row.op)(*leaves)
        assert_agree(results, case.bind(row.reference)(*leaves))
    assert not any(result.requires_grad for result in results)


@each_op()
def test_gradients_accumulate_over_two_backwards(device, row, config):
    def twice(function, *leaves):
        loss = energy(function(*leaves))
        loss.backward(retain_graph=True)
        loss.backward()
        return [leaf.grad.to_dense() for leaf in leaves]

    same_through_op_and_reference(row, draw(row, config, device=device), twice)


@each_op()
def test_a_result_can_be_changed_in_place(device, row, config):
    def in_place(function, *leaves):
        return torch.autograd.grad(energy([function(*leaves)[0].mul_(3)]), leaves)

    same_through_op_and_reference(row, draw(row, config, device=device), in_place)


@each_op()
def test_an_input_changed_before_the_backward_is_an_error(device, row, config):
    case = draw(row, config, device=device)
    inputs = [leaf.clone() for leaf in case.leaves()]
    loss = energy(case.bind(row.op)(*inputs))
    inputs[-1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_op()
def test_the_backward_frees_the_inputs(device, row, config):
    case = draw(row, config, device=device)
    inputs = [leaf.clone() for leaf in case.leaves()]
    alive = [weakref.ref(tensor.untyped_storage()) for tensor in inputs]
    gc.disable()
    try:
        loss = energy(case.bind(row.op)(*inputs))
        del inputs
        loss.backward()
        assert [ref() for ref in alive] == [None] * len(alive)
    finally:
        gc.enable()


@each_op()
def test_activation_checkpointing(device, row, config):
    case = draw(row, config, device=device)
    found = case.run_bound(lambda *leaves: checkpoint(case.bind(row.op), *leaves, use_reentrant=False))
    assert_agree(found, case.run(row.reference))


@each_op()
def test_gradient_penalty(device, row, config):
    def penalised(function, *leaves):
        first = torch.autograd.grad(energy(function(*leaves)), leaves, create_graph=True)
        return [*first, *torch.autograd.grad(energy(first), leaves)]

    same_through_op_and_reference(row, draw(row, config, device=device), penalised)


@pytest.mark.parametrize("route", [nullcontext, use_reference])
@each_option(TINY | {"batch": 0})
def test_second_order_of_an_empty_batch_is_zero(device, row, config, route):
    case = draw(row, config, device=device)
    sparse = [{"sparse": True}] if row.name == "field_aware_inner" else []
    for options in [{}, *sparse]:
        leaves = case.leaves()
        with route():
            loss = energy(case.bind(partial(row.op, **options))(*leaves))
        first = [grad.to_dense() for grad in torch.autograd.grad(loss, leaves, create_graph=True)]
        second = [grad.to_dense() for grad in torch.autograd.grad(energy(first), leaves)]
        torch.testing.assert_close(second, [torch.zeros_like(leaf) for leaf in leaves], rtol=0, atol=0)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda space, x, w: space.cin_layer(x, x, w), id="x_twice"),
        pytest.param(lambda space, x, w: space.cin_layer(x[:], x, w), id="x_and_its_view"),
        pytest.param(lambda space, x, w: space.cin(x, [w, w]), id="weight_twice"),
        pytest.param(lambda space, x, w: space.outer_projection(w, w) * x.sum(), id="weight_as_input"),
    ],
)
def test_one_tensor_in_two_arguments_is_counted_once_in_each(device, call, create_graph):
    leaves = [torch.randn(n, 4, 4, dtype=torch.float64, device=device, requires_grad=True) for n in (3, 4)]
    found = torch.autograd.grad(energy([call(ops, *leaves)]), leaves, create_graph=create_graph)
    assert_agree(found, torch.autograd.grad(energy([call(reference, *leaves)]), leaves))


def _jvp(function, *leaves):
    primals = tuple(leaf.detach() for leaf in leaves)
    return torch.func.jvp(function, primals, tuple(primal.cos() for primal in primals))[1]


def _dual_numbers(function, *leaves):
    with forward_ad.dual_level():
        results = function(*(forward_ad.make_dual(leaf.detach(), leaf.detach().cos()) for leaf in leaves))
        return [forward_ad.unpack_dual(result).tangent for result in results]


def _grad(function, *leaves):
    return torch.func.grad(lambda tensors: energy(function(*tensors)))(leaves)


def _hessian(function, first, *rest):
    return [torch.func.hessian(lambda tensor: energy(function(tensor, *rest)))(first)]


def _backward_through_vmap(function, *leaves):
    results = torch.vmap(function)(*(torch.stack([leaf, leaf.cos()]) for leaf in leaves))
    return [*results, *torch.autograd.grad(sum(result.sum() for result in results), leaves)]


def _vmap_over_backward(function, *leaves):
    result = function(*leaves)[0]
    grads = torch.stack([result.detach().cos(), result.detach().sin()])
    return torch.vmap(lambda grad: torch.autograd.grad(result, leaves, grad, retain_graph=True))(grads)


@pytest.mark.parametrize(
    "transform", [_jvp, _dual_numbers, _grad, _hessian, _backward_through_vmap, _vmap_over_backward]
)
@each_op()
def test_transform(device, row, config, transform):
    same_through_op_and_reference(row, draw(row, config, device=device), transform)


@each_op()
def test_second_order_under_checkpointing(device, row, config):
    def penalty(function, *leaves):
        loss = checkpoint(lambda *tensors: energy(function(*tensors)), *leaves, use_reentrant=False)
        return torch.autograd.grad(energy(torch.autograd.grad(loss, leaves, create_graph=True)), leaves)

    same_through_op_and_reference(row, draw(row, config, device=device), penalty)


def test_checkpointing_under_use_reference(device):
    x = torch.randn(3, 4, 5, device=device, dtype=torch.float64, requires_grad=True)
    with use_reference():
        result = checkpoint(
            ops.pairwise_inner, x, use_reentrant=False, context_fn=lambda: (use_reference(), use_reference())
        )
    assert_agree(torch.autograd.grad(result.sum(), x), torch.autograd.grad(ops.pairwise_inner(x).sum(), x))


def test_the_result_for_a_tensor_subclass_can_be_changed_in_place(device):
    class Marked(torch.Tensor):
        pass

    x = torch.randn(3, 4, 5, device=device, dtype=torch.float64, requires_grad=True)
    result = ops.bi_interaction(x.as_subclass(Marked)).relu_()
    assert isinstance(result, Marked)
    (grad,) = torch.autograd.grad(result.sum(), x)
    assert_agree(
        [grad.as_subclass(torch.Tensor)], torch.autograd.grad(reference.bi_interaction(x).relu().sum(), x)
    )
