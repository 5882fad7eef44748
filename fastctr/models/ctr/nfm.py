from collections.abc import Sequence

from torch import Tensor, nn

from ...nn import BiInteraction
from ...nn._layer import require_rates
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._mlp import MLP, BatchNorm, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class NFM(CTRModel):
    """Neural factorization machine (He and Chua, 2017): z = linear + head(MLP([dropout(BN(bi)); dense])).

    bi is the sum over i < j of e_i * e_j. `batch_norm` covers it as well as the MLP.

    Args:
        interaction_dropout: the dropout on bi
    """

    recipe = Recipe(options={"embed_dim": 16, "interaction_dropout": 0.2, "batch_norm": False})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 64,
        interaction_dropout: float = 0.5,
        hidden: Sequence[int] = (64,),
        dropout: float = 0.2,
        batch_norm: bool = True,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense, min_fields=2)
        require_rates(self, interaction_dropout=interaction_dropout)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.interaction = BiInteraction()
        self.norm = BatchNorm(embed_dim) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(interaction_dropout)
        self.mlp = MLP(embed_dim + num_dense, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = linear(self.mlp.out_features, 1, bias=False)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        bi = self.dropout(self.norm(self.interaction(self.embedding(ids, values))))
        return self.linear(ids, values) + self.head(self.mlp(with_dense(bi, dense))).squeeze(1)
