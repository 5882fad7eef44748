"""Every route of the CPU kernels is reached on every instruction set, and is right, whatever the threads."""

import pytest
import torch

from fastctr._catalog import CATALOG, at
from fastctr._library import _C
from tests.support import shapes
from tests.support.accuracy import assert_same_bits, check_shape, draw_for
from tests.support.backend import use_threads

pytestmark = [pytest.mark.kernel, pytest.mark.cpu_only]

LINEAR = {"layers": (26, 50), "activation": None}
SPLIT = {"bias": True, "split_half": True}
LONG_ROWS = "forward_long_rows backward_long_rows"
PLAIN = {"mixed": False, "values": False}

# An op, its sizes, and all the routes that a step takes there. The sizes are ragged, and but for those of few
# samples are enough work for three threads.
STEPS = [
    ("cin", at(139, 7, 10, **LINEAR), "cin", "forward_blocks backward_blocks folded pooled_first"),
    ("cin", at(1, 7, 3, **LINEAR), "cin", "forward_few backward_few pooled_first"),
    (
        "cin",
        at(139, 3, 21, **LINEAR, **SPLIT),
        "cin",
        f"forward_blocks backward_blocks folded pooled_first {LONG_ROWS}",
    ),
    ("cin_layer", at(3, 17, 24, maps=9, width=75), "cin", "forward_blocks backward_few"),
    ("field_attention", at(53, 11, 5, heads=3), "field_attention", "across"),
    ("field_attention", at(19, 37, 6, heads=7), "field_attention", "across"),
    ("field_attention", at(7, 23, 20, heads=5), "field_attention", "within"),
    ("field_attention", at(3, 131, 9, heads=2), "field_attention", "within"),
    ("field_aware_inner", at(300, 23, 4, rows=46, **PLAIN), "field_aware_inner", "all_pairs"),
    ("field_aware_inner", at(37, 17, 31, rows=999, **PLAIN), "field_aware_inner", "all_pairs"),
    ("field_aware_inner", at(300, 9, 12, rows=9), "field_aware_inner", "listed_pairs"),
    ("graph_propagate", at(149, 17, 12), "graph_propagate", "by_samples"),
    ("graph_propagate", at(131, 5, 117), "graph_propagate", "by_fields"),
    ("graph_propagate", at(3, 23, 56), "graph_propagate", "by_fields"),
    ("pairwise_attention", at(53, 11, 10, width=13), "pairwise_attention", "across"),
    ("pairwise_attention", at(3, 23, 24, width=13), "pairwise_attention", "within"),
    ("pairwise_bilinear", at(531, 7, 10), "pairwise_bilinear", "forward_blocks backward_blocks"),
    ("pairwise_bilinear", at(129, 2, 259), "pairwise_bilinear", "forward_blocks backward_blocks"),
    ("pairwise_bilinear", at(3, 17, 24), "pairwise_bilinear", "forward_few backward_few"),
    ("pairwise_inner", at(131, 23, 3), "pairwise_inner", "forward_across backward_across"),
    ("pairwise_inner", at(37, 23, 12), "pairwise_inner", "forward_across backward_within"),
    ("pairwise_inner", at(19, 17, 56), "pairwise_inner", "forward_dots backward_within"),
    ("pairwise_product", at(149, 17, 10, kernel="pair"), "pairwise_product", "by_pairs"),
    ("pairwise_product", at(2101, 3, 7, kernel="pair"), "pairwise_product", "by_pairs"),
    ("pairwise_product", at(5, 11, 37, kernel="pair"), "pairwise_product", "few"),
    ("pairwise_product", at(53, 23, 19, kernel="field"), "pairwise_product", "by_fields"),
    ("pairwise_product", at(53, 11, 75, kernel="shared"), "pairwise_product", "by_fields"),
    ("target_projection", at(101, 13, 19, width=29), "target_projection", ""),
]

# Results or gradients of 4 MB, which are written past the caches: in whole lines, and with ragged ends.
STREAMED = [
    ("bi_interaction", at(4099, 17, 16)),
    ("bi_interaction", at(4099, 23, 12)),
    ("cross", {"batch": 4099, "features": 272, "depth": 5}),
    ("cross", {"batch": 4099, "features": 259, "depth": 2}),
    ("factorized_inner", at(4099, 27, 10, width=3)),
    ("field_attention", at(4099, 7, 13, heads=3)),
    ("field_attention", at(1031, 17, 21, heads=3)),
    ("field_aware_inner", at(4099, 24, 1, rows=99, **PLAIN)),
    ("graph_propagate", at(4099, 17, 17)),
    ("pairwise_inner", at(4099, 23, 1)),
    ("pairwise_inner", at(4099, 5, 53)),
    ("pairwise_product", at(523, 23, 9, kernel="identity")),
    ("target_projection", at(4099, 15, 19, width=21)),
]


def param(name, sizes, *more):
    row = CATALOG[name]
    return shapes.param(row, shapes.configure(row, sizes), *more)


def test_the_steps_cover_every_route():
    assert {f"{op}.{name}" for *_, op, names in STEPS for name in names.split()} == set(_C.routes())


@pytest.mark.parametrize(("row", "config", "op", "names"), [param(*step) for step in STEPS])
def test_a_step_takes_its_routes_with_the_same_bits_on_any_threads(backend, row, config, op, names):
    case = draw_for(backend, row, config, torch.float32)
    for variant in backend.variants(torch.float32):
        runs = []
        for threads in (1, 3):
            _C.routes_taken()
            with variant.active(), use_threads(threads):
                runs.append(case.run(row.op))
            assert set(_C.routes_taken()) == {f"{op}.{name}" for name in names.split()}, variant
        assert_same_bits(*runs, variant)


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.thorough)], ids=str
)
@pytest.mark.parametrize(("row", "config"), [param(name, sizes) for name, sizes, *_ in STEPS])
def test_the_routes_are_right(backend, row, config, dtype):
    check_shape(backend, row, config, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_long_rows_add_to_the_gradients_of_other_maps(backend, dtype):
    """The second half of the middle layer is only pooled, and comes after the first."""
    row = CATALOG["cin"]
    check_shape(backend, row, at(41, 3, 19, layers=(6, 10, 7), **SPLIT), dtype)


@pytest.mark.parametrize(("row", "config"), [param(*step) for step in STREAMED])
def test_streamed_outputs(backend, row, config):
    check_shape(backend, row, config, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_shape_of_tile(backend, dtype):
    """The gradient of theta is a product of F rows by H columns, and the others have 2 D rows."""
    row = CATALOG["factorized_inner"]
    for fields in range(1, 14):
        for width in (3, 7, 12, 16, 23, 32, 41, 64):
            check_shape(backend, row, at(2, fields, fields + 1, width=width), dtype)
