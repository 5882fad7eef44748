"""Launches stay within a grid's limits, on a GPU and in the emulator."""

import pytest
import torch

from tests.support import shapes
from tests.support.accuracy import check_kernels, draw_for

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("row", shapes.ROWS, ids=lambda row: row.name)
def test_a_batch_past_65535(backend, row):
    if backend.name == "cpu":
        pytest.skip("needs --backend cuda or simt")
    sizes = {"batch": 65_537, "fields": 2, "dim": 1, "maps": 1, "width": 2, "layers": (2, 1)}
    config = shapes.configure(row, sizes, row.options[0])
    check_kernels(backend, [draw_for(backend, row, config, torch.float16)])
