"""What sets `pairwise_attention` apart: a softmax, and a second result."""

import pytest
import torch

from fastctr import ops
from fastctr._catalog import CATALOG
from tests.support.accuracy import assert_agree, draw_for
from tests.support.case import draw
from tests.support.probes import kernels_called
from tests.support.shapes import FEW, MANY, configure

ROW = CATALOG["pairwise_attention"]
SEVERAL_SLABS = {"batch": 3, "fields": 39, "dim": 5}


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_of_1e4(backend, sign, dtype):
    """A pair's score is +-1e4 times its first product: 1, or else 2 for the pairs of one field.

    They are exact, and so the weights are uniform over the pairs that have the largest. That field is the
    first, a middle or the last, so that the largest comes early or late.
    """
    fields = 39
    x = torch.randn(3, fields, 5).to(backend.device, dtype)
    x[:, :, 0] = 1
    x[[0, 1, 2], [0, 20, fields - 1], 0] = 2
    weight, projection = torch.eye(1, 5).to(x), x.new_tensor([sign * 1e4])
    i, j = torch.triu_indices(fields, fields, 1)
    products = x[:, i].double() * x[:, j].double()
    best = (products[:, :, 0] == (2 if sign > 0 else 1)).double()
    uniform = best / best.sum(1, keepdim=True)
    expected = (uniform[:, :, None] * products).sum(1), uniform

    leaves = [t.requires_grad_() for t in (x, weight, x.new_zeros(1), projection)]
    for variant in backend.variants(dtype):
        with variant.active():
            found = ops.pairwise_attention(*leaves, return_weights=True)
            grads = torch.autograd.grad(found[0], leaves, torch.full_like(found[0], 0.1))
        eps = 2**-10 if variant.tf32 else torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 8)
        for result, exact in zip(found, expected, strict=True):
            assert (result - exact).norm() <= eps * exact.norm(), variant
        assert all(grad.isfinite().all() for grad in grads), variant


@pytest.mark.kernel
@pytest.mark.parametrize("sizes", [FEW, SEVERAL_SLABS], ids=["few", "slabs"])
def test_the_weights_sum_to_one_whatever_the_scale_and_change_nothing(backend, sizes):
    arguments = draw_for(backend, ROW, configure(ROW, sizes), torch.float64).arguments()
    pooled, weights = ROW.op(**arguments)
    assert_agree([weights.sum(1)], [weights.new_ones(len(weights))])
    assert torch.equal(ROW.op(**arguments | {"return_weights": False}), pooled)
    assert_agree([ROW.op(**arguments | {"scale": None})[1]], [weights])


@pytest.mark.kernel
@pytest.mark.parametrize("used", [0, 1], ids=["pooled", "weights"])
@pytest.mark.parametrize("sizes", [FEW, MANY, SEVERAL_SLABS], ids=["few", "many", "slabs"])
def test_the_gradient_through_one_result_alone(backend, sizes, used):
    case = draw_for(backend, ROW, configure(ROW, sizes), torch.float64)

    def gradients(function):
        leaves = case.leaves()
        result = case.bind(function)(*leaves)[used]
        return torch.autograd.grad(result, leaves, case.grads[f"result[{used}]"], materialize_grads=True)

    expected = gradients(ROW.reference)
    for variant in backend.variants(torch.float64):
        with variant.active():
            assert_agree(gradients(ROW.op), expected)


def test_the_gradient_through_the_weights_runs_on_the_kernel(device):
    case = draw(ROW, configure(ROW), device=device)
    weights = case.bind(ROW.op)(*case.leaves())[1]
    with kernels_called() as names:
        weights.square().sum().backward()
    assert names == {"pairwise_attention_backward"}


def test_second_order_through_the_weights_alone(device):
    case = draw(ROW, configure(ROW), device=device)

    def penalised(function):
        leaves = case.leaves()
        (slope,) = torch.autograd.grad(
            case.bind(function)(*leaves)[1].square().sum(), leaves[0], create_graph=True
        )
        return [slope, *torch.autograd.grad(slope.square().sum(), leaves[:4])]

    assert_agree(penalised(ROW.op), penalised(ROW.reference))
