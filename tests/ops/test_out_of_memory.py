"""Running out of memory raises `torch.OutOfMemoryError`. These tensors are views that no machine can fill."""

from contextlib import nullcontext

import pytest
import torch

from fastctr import nn, ops
from tests.support.case import draw
from tests.support.gpu import fused_op
from tests.support.shapes import each_op

VAST = 2**48


def repeated(tensor):
    return tensor[:1].expand(VAST, *tensor.shape[1:])


@pytest.mark.parametrize("requires_grad", [False, True])
@each_op()
def test_a_result(device, row, config, requires_grad):
    case = draw(row, config, device=device)
    vast = case.map(lambda name, tensor: repeated(tensor) if name in case.batched else tensor)
    with pytest.raises(torch.OutOfMemoryError, match=f"{row.name}: {device.type.upper()} out of memory\\."):
        vast.run(row.op, None if requires_grad else [])
    assert all(tensor.isfinite().all() for tensor in case.run(row.op).values())


def test_the_copy_of_a_strided_input(device):
    with pytest.raises(torch.OutOfMemoryError, match="bi_interaction: "):
        ops.bi_interaction(torch.ones(1, 1, 1, device=device).expand(2, VAST, 2))


def test_a_gradient(device):
    """With one field there are no pairs, so the result is empty, and the gradient is the first to fail."""
    x = repeated(torch.ones(1, 1, 4, device=device)).requires_grad_()
    result = ops.pairwise_inner(x)
    with pytest.raises(torch.OutOfMemoryError, match="pairwise_inner_backward: "):
        result.backward(result.detach())


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_under_a_default_device(device, mode):
    with mode(), device, pytest.raises(torch.OutOfMemoryError):
        ops.bi_interaction(repeated(torch.ones(1, 3, 4)))


def test_through_an_exported_module(device):
    x = torch.ones(2, 3, 4, device=device)
    program = torch.export.export(nn.BiInteraction(), (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    with pytest.raises(torch.OutOfMemoryError):
        program.module()(repeated(x))


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (MemoryError("std::bad_alloc"), torch.OutOfMemoryError),
        (RuntimeError("std::bad_alloc"), torch.OutOfMemoryError),
        (RuntimeError("bad launch"), RuntimeError),
    ],
)
def test_small_scratch_counts_and_other_errors_do_not(monkeypatch, device, raised, expected):
    def fail(*args):
        raise raised

    monkeypatch.setattr(fused_op("bi_interaction"), "forward", fail)
    with pytest.raises(RuntimeError, match=str(raised)) as caught:
        ops.bi_interaction(torch.ones(2, 3, 4, device=device))
    assert caught.type is expected
