"""One small shape for each CUDA kernel: what the sanitizers run on a GPU, where each launch is slow.

`make cuda-check` fails on a kernel that this file does not launch.
"""

import pytest
import torch

from fastctr._catalog import CATALOG
from tests.support import shapes
from tests.support.accuracy import check_shape
from tests.training.test_lazy_adam import batches, by_hand, stepped

pytestmark = pytest.mark.kernel


def cases():
    for row in CATALOG.values():
        for sizes in row.cuda_kernels:
            for options in row.options if row.name == "field_aware_inner" else [None]:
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
