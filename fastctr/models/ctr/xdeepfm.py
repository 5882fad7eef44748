from collections.abc import Sequence

from torch import Tensor

from ...nn import CIN
from ...nn._layer import positive_sizes
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class XDeepFM(CTRModel):
    """xDeepFM (Lian et al., 2018): z = linear + cin_head(CIN(E)) + head(MLP([flat(E); dense])).

    Args:
        cin_sizes, cin_bias, cin_activation, cin_split_half: the options of `fastctr.nn.CIN`
    """

    recipe = Recipe(rate=7e-4, options={"cin_sizes": (32, 32), "dropout": 0.5})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        cin_sizes: Sequence[int] = (200, 200, 200),
        cin_bias: bool = False,
        cin_activation: str | None = None,
        cin_split_half: bool = False,
        hidden: Sequence[int] = (400, 400),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        cin_sizes = positive_sizes(self, "cin_sizes", cin_sizes)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.cin = CIN(len(self.fields), cin_sizes, cin_bias, cin_activation, cin_split_half)
        self.cin_head = linear(self.cin.out_features, 1, bias=False)
        self.mlp = MLP(
            len(self.fields) * embed_dim + num_dense, hidden, dropout=dropout, batch_norm=batch_norm
        )
        self.head = linear(self.mlp.out_features, 1, bias=False)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        heads = self.cin_head(self.cin(e)) + self.head(self.mlp(with_dense(e, dense)))
        return self.linear(ids, values) + heads.squeeze(1)
