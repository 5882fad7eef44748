from torch import Tensor

from .._embedding import LinearTerm
from .._field import Fields
from .._recipe import Recipe
from ._model import CTRModel


class LR(CTRModel):
    """Logistic regression: z = b + the sum of w_i x_i."""

    recipe = Recipe(table_rate=0.04)

    def __init__(self, fields: Fields, *, sparse: bool = False) -> None:
        super().__init__(fields)
        self.linear = LinearTerm(self.fields, sparse=sparse)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        return self.linear(ids, values)
