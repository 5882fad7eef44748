"""One small shape for each CUDA kernel: what the sanitizers run on a GPU, where each launch is slow.

`make cuda-check` fails on a kernel that this file does not launch.
"""

import pytest
import torch

from fastctr.bench._table import TABLE
from tests.support import shapes
from tests.support.accuracy import check_shape
from tests.training.test_lazy_adam import batches, by_hand, stepped

pytestmark = pytest.mark.kernel

FIELD_WALKS = [{"fields": fields, "dim": dim} for fields in (5, 17) for dim in (8, 6, 3)]
FIELD_TILES = [{"fields": fields, "dim": 6} for fields in (5, 17, 33, 49)]
ODD_DIM = {"dim": 3}  # takes an op's general kernels

SIZES = {
    "bi_interaction": FIELD_WALKS,
    "outer_projection": FIELD_WALKS,
    "pairwise_inner": [*FIELD_TILES, ODD_DIM],
    "factorized_inner": [*FIELD_TILES, ODD_DIM, {"batch": 64, "fields": 16, "dim": 128, "width": 16}],
    "graph_propagate": [*FIELD_TILES, *({"dim": dim} for dim in (18, 34, 50)), ODD_DIM],
    "cin_layer": [{"width": width} for width in (5, 40, 100)],
    "cin": [{"layers": (4, 40), "activation": None}, {"layers": (3,), "dim": 44, "activation": "relu"}],
    "pairwise_bilinear": [{"kernel": "full", "dim": dim} for dim in (6, 3)],
    "pairwise_attention": [{"dim": 6}, {"dim": 6, "width": 18}, {"dim": 18}, ODD_DIM],
    "field_aware_inner": [{"batch": 9, "dim": 4}, {"batch": 9, "dim": 3}],
    "cross": [{"features": 20}, {"features": 19}],
}


def cases():
    for name, row in TABLE.items():
        for sizes in SIZES[name]:
            for options in row.options if name == "field_aware_inner" else [None]:
                yield shapes.param(row, shapes.configure(row, shapes.FEW | sizes, options))


@pytest.fixture(autouse=True)
def _on_cuda_kernels(backend):
    if backend.name == "cpu":
        pytest.skip("needs --backend cuda or simt")


@pytest.mark.parametrize("dtype", shapes.DTYPES, ids=str)
@pytest.mark.parametrize(("row", "config"), list(cases()))
def test_op(backend, row, config, dtype):
    check_shape(backend, row, config, dtype)


@pytest.mark.parametrize("dtype", shapes.DTYPES, ids=str)
def test_lazy_adam(device, dtype):
    start, steps = torch.randn(9, 5).to(dtype), list(batches((9, 5), 40, dtype, steps=1))
    found = stepped(start.to(device), [(rows.to(device), values.to(device)) for rows, values in steps])
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(
        found.cpu().double(), by_hand(start, steps, 0.1), rtol=eps, atol=1e3 * eps**2 + eps
    )
