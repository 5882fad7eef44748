from collections.abc import Sequence

import torch
from torch import Tensor

from ...nn import PairwiseInner
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, checked_sizes, linear
from .._recipe import Recipe
from ._model import CTRModel


class DLRM(CTRModel):
    """DLRM (Naumov et al., 2019): z = head(MLP([d; <x_i, x_j> for i < j])), with X = [d; E].

    d = bottom(dense) is as wide as an embedding. With no dense inputs there is no d, and X = E.

    Args:
        bottom_hidden: the bottom MLP's sizes before its last, `embed_dim`. It has no dropout or batch norm.
    """

    recipe = Recipe(table_rate=0.03, options={"hidden": (256, 128), "dropout": 0.2, "init_std": 0.1})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 16,
        bottom_hidden: Sequence[int] = (512, 256, 64),
        hidden: Sequence[int] = (512, 256),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense, min_fields=1 if num_dense else 2)
        bottom_hidden = checked_sizes(bottom_hidden, "bottom_hidden")
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.bottom = MLP(num_dense, (*bottom_hidden, embed_dim)) if num_dense else None
        self.interaction = PairwiseInner()
        count = len(self.fields) + (1 if num_dense else 0)
        width = count * (count - 1) // 2 + (embed_dim if num_dense else 0)
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = linear(self.mlp.out_features, 1)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        if self.bottom is None or dense is None:
            x = self.interaction(e)
        else:
            d = self.bottom(dense.to(e.dtype)).to(e.dtype)  # autocast may have narrowed it
            x = torch.cat([d, self.interaction(torch.cat([d.unsqueeze(1), e], dim=1))], dim=1)
        return self.head(self.mlp(x)).squeeze(1)
