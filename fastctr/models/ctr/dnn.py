from collections.abc import Sequence

from torch import Tensor

from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class DNN(CTRModel):
    """Embeddings into an MLP: z = head(MLP([flat(E); dense]))."""

    recipe = Recipe(rate=7e-4, options={"dropout": 0.5})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.mlp = MLP(
            len(self.fields) * embed_dim + num_dense, hidden, dropout=dropout, batch_norm=batch_norm
        )
        self.head = linear(self.mlp.out_features, 1)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        return self.head(self.mlp(with_dense(self.embedding(ids, values), dense))).squeeze(1)
