"""Embedding tables, and what the models do with their rows."""

import torch
from torch import Tensor

from ..._torch import entries
from .._embedding import BaseEmbedding


class IdEmbedding(BaseEmbedding):
    """The vectors of one kind of id: [B,N] -> [B,N,embed_dim]."""

    def __init__(self, size: int, embed_dim: int, init_std: float, sparse: bool) -> None:
        super().__init__(size, embed_dim, init_std, sparse)

    def forward(self, rows: Tensor, values: Tensor | None = None) -> Tensor:
        return self._scaled(rows, values)


@torch.no_grad()
def into_unit_ball_(table: IdEmbedding) -> None:
    table.weight.div_(torch.linalg.vector_norm(table.weight, dim=1, keepdim=True).clamp(min=1))


@torch.no_grad()
def moved_into_unit_ball_(table: IdEmbedding) -> None:
    """The same after an optimiser's step, which under a sparse gradient moves only that gradient's rows."""
    weight = table.weight
    if weight.grad is None or not weight.grad.is_sparse:
        return into_unit_ball_(table)
    index, _ = entries(weight.grad)
    rows = weight.index_select(0, index)
    weight.index_copy_(0, index, rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=1)))


def concatenated(*parts: Tensor) -> Tensor:
    """[a; b; ...] for each pair, from parts that broadcast to [B,N,their width]: [B*N, sum of widths]."""
    pairs = torch.broadcast_shapes(*[part.shape[:2] for part in parts])
    return torch.cat([part.expand(*pairs, -1) for part in parts], 2).flatten(0, 1)
