"""A step of Fi-GNN's GRU, with its matrix products, as one op."""

import torch
from torch import Tensor

from ...reference.gru_cell import gru_cell as _reference
from .._dispatch import FusedOp
from .._shapes import Shapes


def gru_cell(
    x: Tensor, h: Tensor, weight_x: Tensor, weight_h: Tensor, bias_x: Tensor, bias_h: Tensor
) -> Tensor:
    """x and h [B,N], the weights [3N,N] and the biases [3N] -> the next state, [B,N]."""
    tensors = x, h, weight_x, weight_h, bias_x, bias_h
    return _op(*tensors, torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _shapes(
    x: Tensor, h: Tensor, weight_x: Tensor, weight_h: Tensor, bias_x: Tensor, bias_h: Tensor, save: bool
) -> list[list[int]]:
    shapes = Shapes("gru_cell", "x", x)
    shapes.check("x", x, "BN")
    shapes.check("h", h, "BN")
    return [shapes.of("BN")] * (5 if save else 1)


_op = FusedOp("gru_cell", lambda *args: _reference(*args[:-1]), _shapes, samples=lambda draw, tf32: [])
