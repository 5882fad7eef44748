from torch import Tensor

from ...nn import BiInteraction
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._recipe import Recipe
from ._model import CTRModel


class FM(CTRModel):
    """Factorization machine (Rendle, 2010): z = linear + the sum over i < j of <e_i, e_j>."""

    recipe = Recipe(table_rate=0.02)
    _starts_from_fm = False

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.interaction = BiInteraction()

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        return self.linear(ids, values) + self.interaction(self.embedding(ids, values)).sum(1)
