import torch
from torch import Tensor

from .. import ops
from ._layer import Device, Stateless


class PairwiseInner(Stateless):
    """<x_i, x_j> for each i < j, or each i <= j with `diagonal`: [B,F,D] -> [B,P]."""

    def __init__(
        self, diagonal: bool = False, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(device, dtype)
        self.diagonal = diagonal

    def forward(self, x: Tensor) -> Tensor:
        return ops.pairwise_inner(x, self.diagonal)

    def extra_repr(self) -> str:
        return f"diagonal={self.diagonal}"
