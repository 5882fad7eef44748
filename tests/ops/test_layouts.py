"""Any strides and storage offset, in inputs and in incoming gradients."""

import random

import pytest
import torch

from tests.support import shapes
from tests.support.accuracy import check_kernels, check_shape, draw_enough, draw_for
from tests.support.shapes import FEW, MANY, each_op, each_shape

pytestmark = pytest.mark.kernel

ALIGNED = {"batch": 17, "fields": 8, "dim": 16, "maps": 8, "width": 16, "layers": (16, 16)}


def relaid(tensor, order=None, step=1, gap=0, offset=0):
    """The same values in a new storage, whose other elements spoil whatever reads them.

    `order` lists the axes from the outermost in, `step` is the innermost stride, `gap` pads the outermost.
    """
    order = list(order or range(tensor.dim()))
    strides, extent = [0] * tensor.dim(), step
    for axis in reversed(order):
        strides[axis] = extent + gap * (axis == order[0])
        extent = strides[axis] * tensor.shape[axis]
    storage = tensor.new_full([offset + extent], float("nan") if tensor.is_floating_point() else -1)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


LAYOUTS = {
    "permuted": lambda tensor: relaid(tensor, order=reversed(range(tensor.dim()))),
    "every_other": lambda tensor: relaid(tensor, step=2),
    "from_element_1": lambda tensor: relaid(tensor, offset=1),
    "from_element_3": lambda tensor: relaid(tensor, offset=3),
    "odd_gaps_between_samples": lambda tensor: relaid(tensor, gap=3),
    "aligned_gaps_between_samples": lambda tensor: relaid(tensor, gap=16),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("row", "config"),
    [
        shapes.param(row, shapes.configure(row, sizes), thorough=sizes is FEW)
        for row in shapes.ROWS
        for sizes in (FEW, ALIGNED)
    ],
)
def test_layout(backend, row, config, layout, dtype):
    check_shape(backend, row, config, dtype, lambda _, tensor: LAYOUTS[layout](tensor))


@each_shape(lambda row: [shapes.random_sizes(row, seed) for seed in range(8)])
def test_random_shapes_and_layouts(backend, row, config, dtype):
    rng = random.Random(f"{config} {dtype}")

    def scatter(_, tensor):
        order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.3 else None
        return relaid(tensor, order, rng.choice([1, 1, 1, 2]), rng.choice([0, 0, 1, 8]), rng.randrange(9))

    check_shape(backend, row, config, dtype, scatter)


@each_op(FEW, MANY)
def test_gradient_of_a_sum(backend, row, config):
    """`.sum().backward()` sends back one element, with every stride zero."""
    case = draw_for(backend, row, config, torch.float64)
    check_kernels(
        backend, [case.map(lambda name, t: t.new_ones([]).expand_as(t) if name in case.grads else t)]
    )


@each_op(FEW, MANY)
def test_one_sample_expanded_to_a_batch(backend, row, config):
    case = draw_for(backend, row, config, torch.float64)
    check_kernels(backend, [case.map(lambda name, t: t[:1].expand_as(t) if name in case.batched else t)])


@each_op(FEW | {"batch": 2}, MANY)
def test_offsets_past_two_to_the_31(backend, row, config):
    """Samples lie far apart in one allocation, whose untouched pages cost nothing."""
    cases = draw_enough(backend, row, config, torch.bfloat16)
    stride, used = 2**31 // (config["batch"] - 1) + 8, 0
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=backend.device)

    def spread(name, tensor):
        nonlocal used
        if name not in cases[0].batched or not tensor.is_floating_point():
            return tensor
        view = storage.as_strided(tensor.shape, (stride, *tensor.stride()[1:]), used)
        used += tensor[0].numel()
        return view.copy_(tensor)

    check_kernels(backend, [case.map(spread) for case in cases])
