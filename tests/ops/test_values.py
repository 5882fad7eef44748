"""Results and gradients of every kernel variant, against the float64 reference."""

import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fastctr._catalog import CATALOG
from tests.support import shapes
from tests.support.accuracy import (
    Judge,
    assert_same_bits,
    check_kernels,
    check_shape,
    draw_enough,
    draw_for,
    over_enough_draws,
)
from tests.support.backend import deterministic, use_threads
from tests.support.shapes import DTYPES, FEW, MANY, each_op, each_option, each_shape

pytestmark = pytest.mark.kernel

# Enough work that every kernel splits it among threads and blocks.
SPLIT = {"batch": 613, "fields": 23, "dim": 20, "maps": 12, "width": 20, "layers": (12, 10), "rows": 999}


@each_shape(lambda row: [*shapes.EDGES, *row.edges])
def test_edge_shapes(backend, row, config, dtype):
    check_shape(backend, row, config, dtype)


@each_shape(lambda row: [*shapes.LONG_SUMS, *row.long_sums], [torch.float32])
def test_long_sums(backend, row, config, dtype):
    check_shape(backend, row, config, dtype)


@each_shape(lambda row: [{"batch": 5003}], [torch.bfloat16, torch.float16])
def test_16_bit_gradients_are_summed_in_float32(backend, row, config, dtype):
    check_kernels(backend, [draw_for(backend, row, config, dtype)])


@each_option(SPLIT)
def test_work_split_among_threads(backend, row, config):
    with use_threads(3):
        check_shape(backend, row, config, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes", [FEW, MANY, {"batch": 9, "fields": 39, "dim": 16}], ids=["few", "many", "wide"]
)
def test_cin_layer_of_x_with_itself(backend, sizes, dtype):
    def symmetric(layer):
        return lambda x, weight, bias: layer(x, x, weight, bias)

    row = CATALOG["cin_layer"]
    config = shapes.configure(row, sizes | {"maps": sizes["fields"], "width": 17})
    case = draw_for(backend, row, config, dtype)
    del case.template["hidden"], case.inputs["hidden"]
    stand_in = SimpleNamespace(op=symmetric(row.op), reference=symmetric(row.reference))
    check_kernels(backend, [replace(case, row=stand_in)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cin_layer_on_the_middle_tile_of_maps(backend, dtype):
    """On a GPU each dtype has its own kernels for 33 to 64 maps, and the edge shapes only sample dtypes."""
    row = CATALOG["cin_layer"]
    config = shapes.configure(row, {"batch": 9, "dim": 8, "width": 50})
    check_kernels(backend, draw_enough(backend, row, config, dtype))


def test_bi_interaction_does_not_cancel(backend):
    """Half of (sum^2 - sum of squares) has no digit left when one field dwarfs the others."""
    row = CATALOG["bi_interaction"]
    case = draw_for(backend, row, shapes.configure(row, MANY), torch.float32)
    case.inputs["x"][:, 2] *= 1e5
    judge = Judge(case)
    for variant in backend.variants(torch.float32):
        with variant.active():
            found = case.run(row.op, wanted=[])
        judge.check(found, label=str(variant))


@pytest.mark.parametrize("fields", [2, 45])
def test_bi_interaction_gives_a_dominant_field_its_gradient(device, fields):
    """The sum of the fields less one of them has no digit left when that one dwarfs the others."""
    x = torch.ones(3, fields, 8, device=device)
    x[:, 1] = 1e9
    (grad,) = torch.autograd.grad(CATALOG["bi_interaction"].op(x.requires_grad_()).sum(), x)
    assert grad[:, 1].eq(fields - 1).all()


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("bi_interaction", {"batch": 4, "fields": 300, "dim": 8}),
        ("cross", {"batch": 300_000, "features": 5, "depth": 2}),
        ("cin_layer", {"batch": 300_000, "fields": 1, "dim": 8, "maps": 1, "width": 2, "bias": True}),
    ],
)
def test_sums_of_equal_terms(backend, name, config):
    """They all round the same way. The gradient of a mean is made of them."""
    case = draw_for(backend, CATALOG[name], config, torch.float32)
    constant = {*case.grads, "x"} if name == "bi_interaction" else set(case.grads)
    check_kernels(backend, [case.map(lambda key, t: torch.full_like(t, 0.1) if key in constant else t)])


def test_factorized_inner_sums_before_it_squares(device):
    """Squaring first would give 30."""
    x, theta = torch.tensor([[[1.0, 2], [3, 4]]], device=device), torch.tensor([[1.0, -1]], device=device)
    row = CATALOG["factorized_inner"]
    assert row.op(x, theta).tolist() == row.reference(x, theta).tolist() == [[8]]


@each_option(FEW, MANY)
def test_every_subset_of_wanted_gradients(backend, row, config):
    over_enough_draws(
        partial(_check_subsets, backend, row), partial(draw_enough, backend, row, config, torch.float32)
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("graph_propagate", {"batch": 9, "fields": 3, "dim": 105}), ("outer_projection", MANY | {"batch": 131})],
)
def test_wanted_gradients_on_the_other_routes(backend, name, sizes):
    test_every_subset_of_wanted_gradients(backend, CATALOG[name], shapes.configure(CATALOG[name], sizes))


def _check_subsets(backend, row, cases):
    judge, names = Judge(*cases), cases[0].differentiable
    sizes = range(len(names) + 1) if len(names) <= 5 else [0, 1, len(names) - 1]  # a list of tables is long
    subsets = [subset for size in sizes for subset in itertools.combinations(names, size)]
    for wanted, variant in itertools.product(subsets, backend.variants(torch.float32)):
        with variant.active():
            runs = [case.run(row.op, wanted) for case in cases]
        judge.check(*runs, tf32=variant.tf32, label=f"{variant}, wanting {wanted}")


@pytest.mark.parametrize("poison", [float("nan"), pytest.param(float("inf"), marks=pytest.mark.thorough)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_option(FEW, MANY)
def test_nan_and_infinity_stay_in_their_sample(backend, row, config, dtype, poison):
    clean = draw_for(backend, row, config, dtype)
    sick = torch.arange(config["batch"], device=backend.device) % 17 == 1

    def infect(name, tensor):
        if name not in clean.batched or not tensor.is_floating_point():
            return tensor
        return tensor.index_put((sick,), tensor.new_tensor(poison))

    def healthy_part(run):
        return {name: t[~sick] for name, t in run.items() if name.removeprefix("grad of ") in clean.batched}

    for variant in backend.variants(dtype):
        with variant.active():
            expected, found = clean.run(row.op), clean.map(infect).run(row.op)
        assert_same_bits(healthy_part(found), healthy_part(expected), variant)
        for name in clean.grads if clean.batched.intersection(clean.differentiable) else []:
            assert not found[name][sick].isfinite().flatten(1).all(1).any(), f"{name} hides it ({variant})"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_op(MANY, SPLIT)
def test_same_bits_in_every_run_with_any_number_of_threads(backend, row, config, dtype):
    case = draw_for(backend, row, config, dtype)
    # The emulator itself runs each launch twice, in opposite orders, and raises if the bits differ.
    counts = {"cpu": [2, 2, 1, 3], "cuda": [2, 2], "simt": [2]}[backend.name]
    for variant in backend.variants(dtype):
        runs = []
        for count in counts:
            with variant.active(), use_threads(count), deterministic(backend.name != "cpu"):
                runs.append(case.run(row.op))
            assert_same_bits(runs[-1], runs[0], f"{variant}, {count} threads")
