"""When these kernels may run."""

import torch
from torch import Tensor

from ... import _C
from .._dispatch import is_plain_eager


def on_kernels(*tensors: Tensor | None) -> bool:
    """The first tensor, which must be given, sets the dtype."""
    lead = tensors[0]
    assert lead is not None
    return is_plain_eager(*tensors) and lead.is_cpu and lead.dtype in (torch.float32, torch.float64)


def in_huge_pages(tensor: Tensor) -> Tensor:
    """Advises them for a tensor that was just allocated, and whose rows will be read at random."""
    if is_plain_eager(tensor) and tensor.is_cpu and tensor.is_contiguous():
        _C.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
