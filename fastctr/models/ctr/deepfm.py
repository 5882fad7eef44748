from collections.abc import Sequence

from torch import Tensor

from ...nn import BiInteraction
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class DeepFM(CTRModel):
    """DeepFM (Guo et al., 2017): z = linear + FM's pair term + head(MLP([flat(E); dense]))."""

    recipe = Recipe(table_rate=0.015, rate=7e-4)

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.5,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.interaction = BiInteraction()
        self.mlp = MLP(
            len(self.fields) * embed_dim + num_dense, hidden, dropout=dropout, batch_norm=batch_norm
        )
        self.head = linear(self.mlp.out_features, 1, bias=False)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        deep = self.head(self.mlp(with_dense(e, dense))).squeeze(1)
        return self.linear(ids, values) + self.interaction(e).sum(1) + deep
