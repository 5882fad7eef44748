from torch import Tensor

from .._embedding import FieldAware, LinearTerm
from .._field import Fields
from .._recipe import Recipe
from ._model import CTRModel


class FFM(CTRModel):
    """Field-aware factorization machine (Juan et al., 2016): z = linear + the sum over i < j of <e_ij, e_ji>.

    e_ij is the vector that field i's id keeps for field j. The table's place for e_ii is unused.
    """

    recipe = Recipe(table_rate=0.04)

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 4,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, min_fields=2)
        self.inner = FieldAware(self.fields, embed_dim, init_std, sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        return self.linear(ids, values) + self.inner(ids, values).sum(1)
