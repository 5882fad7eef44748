"""Argument checks for the routes that never reach a binding: tracing and the reference.

The rules and the messages are those of csrc/ops/op.cpp, which checks eager calls at a fraction of the cost.
"""

from typing import NoReturn

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class Shapes:
    """The sizes of one call, by axis letter. The first tensor to use a letter sets it for the rest.

    A digit is an axis of that size.
    """

    def __init__(self, op: str, lead_name: str, lead: Tensor) -> None:
        self.op, self.lead_name, self.lead = op, lead_name, lead
        self.sizes: dict[str, int] = {}
        if lead.dtype not in _FLOATS:
            self.fail(f"{lead_name} must be float16, bfloat16, float32 or float64, got {_dtype_name(lead)}")

    def check(self, name: str, tensor: Tensor, shape: str, indices: bool = False) -> None:
        lead = self.lead
        if tensor.device != lead.device:
            self.fail(f"{name} must be on {lead.device} like {self.lead_name}, got {tensor.device}")
        if indices and tensor.dtype != torch.int64:  # the public function has widened int32
            self.fail(f"{name} must be int32 or int64, got {_dtype_name(tensor)}")
        if not indices and tensor.dtype != lead.dtype:
            self.fail(f"{name} must be {_dtype_name(lead)} like {self.lead_name}, got {_dtype_name(tensor)}")
        known = dict(self.sizes)
        self.sizes |= {axis: int(axis) for axis in shape if axis.isdigit()}
        if tensor.dim() != len(shape) or any(
            self.sizes.setdefault(axis, size) != size for axis, size in zip(shape, tensor.shape, strict=True)
        ):
            expected = ", ".join(f"{axis}={known[axis]}" if axis in known else axis for axis in shape)
            self.fail(f"{name} must be [{expected}], got {list(tensor.shape)}")

    def of(self, shape: str) -> list[int]:
        return [self.sizes[axis] for axis in shape]

    def fail(self, message: str) -> NoReturn:
        raise ValueError(f"{self.op}: {message}")
