"""Gradients whose terms cancel, where one rounding error can be all that is left."""

import pytest
import torch

from fastctr._catalog import CATALOG, at
from tests.support.accuracy import draw_for

pytestmark = [pytest.mark.kernel, pytest.mark.cpu_only]


@pytest.mark.parametrize("batch", [3, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_rounding_of_saved_attention_stays_out_of_the_bias(backend, dtype, batch):
    """Every unit is active, so the bias moves all scores alike, and its gradient is zero.

    The weights that the backward gets are rounded, and no longer sum to one.
    """
    row = CATALOG["pairwise_attention"]
    case = draw_for(backend, row, at(batch, 4, 8, width=5), dtype)
    case.inputs["bias"].fill_(100)
    for variant in backend.variants(dtype):
        with variant.active():
            grads = case.run(row.op)
        assert grads["grad of bias"].norm() < 0.02 * torch.finfo(dtype).eps * grads["grad of weight"].norm()
