from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...nn import CINLayer
from .._mlp import MLP, BatchNorm, checked_sizes, linear
from .._recipe import Recipe
from ._factorised_start import StartsFromFactorisation


class ONCF(StartsFromFactorisation):
    """head(MLP(flat(p q^T))), trained by BPR. Outer Product-based Neural Collaborative Filtering, 2018.

    The first layer is a `cin_layer` with D = 1, so the outer product is never stored.

    Args:
        hidden: by default three layers, each half as wide as its input.
    """

    recipe = Recipe(rate=0.001)
    _chunk_size = 1 << 12

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        embed_dim: int = 64,
        hidden: Sequence[int] | None = None,
        dropout: float = 0.0,
        batch_norm: bool = False,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(num_users, num_items, "bpr", embed_dim, init_std, sparse)
        sizes = checked_sizes(
            [max(1, int(embed_dim) ** 2 >> n) for n in (1, 2, 3)] if hidden is None else hidden
        )
        if not sizes:
            raise ValueError("ONCF: hidden must have at least one size")
        self.outer = CINLayer(embed_dim, embed_dim, sizes[0], bias=not batch_norm)
        self.norm = BatchNorm(sizes[0]) if batch_norm else nn.Identity()
        self.mlp = MLP(sizes[0], sizes[1:], dropout=dropout, batch_norm=batch_norm)
        self.dropout = nn.Dropout(dropout)
        self.head = linear(sizes[-1], 1, bias=False)

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        p, q = torch.broadcast_tensors(self.user_embedding(users), self.item_embedding(items))
        first = self.outer(p.flatten(0, 1)[:, :, None], q.flatten(0, 1)[:, :, None]).squeeze(2)
        return self.head(self.mlp(self.dropout(self.norm(first).relu())))
