import torch
from torch import Tensor

from ...nn import PairwiseBilinear
from .._checks import require_choice
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._recipe import Recipe
from ._model import CTRModel


class FwFM(CTRModel):
    """Field-weighted FM (Pan et al., 2018): z = linear + the sum over i < j of e_i^T K_ij e_j.

    Each K_ij starts as the identity, so the model starts as an FM.

    Args:
        kernel: K_ij is a "scalar". "diagonal" and "full" give the field-matrixed FM (FmFM; Sun et al., 2021).
    """

    recipe = Recipe(table_rate=0.02)

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        kernel: str = "scalar",
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, min_fields=2)
        require_choice(self, "kernel", kernel, ("scalar", "diagonal", "full"))
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.interaction = PairwiseBilinear(len(self.fields), embed_dim, kernel)
        with torch.no_grad():
            self.interaction.weight.copy_(torch.eye(embed_dim) if kernel == "full" else torch.ones(()))

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        return self.linear(ids, values) + self.interaction(self.embedding(ids, values)).sum(1)
