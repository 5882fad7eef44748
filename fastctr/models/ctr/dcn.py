from collections.abc import Sequence

import torch
from torch import Tensor

from ...nn import Cross
from .._checks import require_sizes
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class DCN(CTRModel):
    """Deep & cross network (Wang et al., 2017): z = head([x_L; MLP(x_0)]), with x_0 = [flat(E); dense].

    Args:
        cross_layers: L, the number of steps x_(l+1) = x_0 (x_l . w_l) + b_l + x_l
    """

    recipe = Recipe(
        table_rate=0.01,
        rate=7e-4,
        options={"cross_layers": 2, "hidden": (400, 400), "dropout": 0.5, "batch_norm": False},
    )

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        cross_layers: int = 6,
        hidden: Sequence[int] = (1024, 1024),
        dropout: float = 0.0,
        batch_norm: bool = True,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        require_sizes(self, cross_layers=cross_layers)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        width = len(self.fields) * embed_dim + num_dense
        self.cross = Cross(width, cross_layers)
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = linear(width + self.mlp.out_features, 1)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        x = with_dense(self.embedding(ids, values), dense)
        return self.head(torch.cat([self.cross(x), self.mlp(x)], dim=1)).squeeze(1)
