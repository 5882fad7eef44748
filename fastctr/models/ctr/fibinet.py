from collections.abc import Sequence

import torch
from torch import Tensor

from ...nn import PairwiseProduct
from .._checks import require_choice, require_sizes
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._model import CTRModel


class FiBiNET(CTRModel):
    """FiBiNET (Huang et al., 2019): z = linear + head(MLP([p(E); p'(a E); dense])).

    p and p' each give (e_i W) * e_j for all i < j, with matrices of their own. The fields' weights are
    a = ReLU(W2 ReLU(W1 s)), where s_i is the mean of e_i.

    Args:
        kernel: a W for each "pair" or for each first "field", or a "shared" one
        reduction: W1 has F // reduction rows, and at least one
    """

    recipe = Recipe(options={"kernel": "field", "hidden": (128, 128), "init_std": 0.1})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        kernel: str = "pair",
        reduction: int = 3,
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.5,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense, min_fields=2)
        require_choice(self, "kernel", kernel, ("pair", "field", "shared"))
        require_sizes(self, reduction=reduction)
        count = len(self.fields)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.squeeze = linear(count, max(count // reduction, 1), bias=False)
        self.excite = linear(self.squeeze.out_features, count, bias=False)
        self.product = PairwiseProduct(count, embed_dim, kernel)
        self.weighted_product = PairwiseProduct(count, embed_dim, kernel)
        width = 2 * self.product.num_pairs * embed_dim + num_dense
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = linear(self.mlp.out_features, 1, bias=False)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        weights = self.excite(self.squeeze(e.mean(2)).relu()).relu()
        parts = [self.product(e).flatten(1), self.weighted_product(weights.unsqueeze(2) * e).flatten(1)]
        if dense is not None:
            parts.append(dense.to(parts[0].dtype))
        return self.linear(ids, values) + self.head(self.mlp(torch.cat(parts, dim=1))).squeeze(1)
