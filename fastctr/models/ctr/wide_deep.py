from collections.abc import Sequence

from torch import Tensor

from .._checks import require_sizes
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._crosses import Crosses
from ._model import CTRModel, with_dense


class WideDeep(CTRModel):
    """Wide & Deep (Cheng et al., 2016): z = linear + the crosses' weights + head(MLP([flat(E); dense])).

    Args:
        crosses: groups of two or more fields, by name or position. Each tuple of a group's ids has a weight.
        cross_buckets: the most weights that one cross has. A cross with more tuples than that is hashed.
    """

    recipe = Recipe(rate=7e-4, options={"embed_dim": 10, "hidden": (400, 400, 400), "dropout": 0.5})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 32,
        crosses: Sequence[Sequence[str | int]] = (),
        cross_buckets: int = 100_000,
        hidden: Sequence[int] = (1024, 512, 256),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        require_sizes(self, cross_buckets=cross_buckets)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.crosses = Crosses(self.fields, crosses, int(cross_buckets), sparse) if crosses else None
        self.mlp = MLP(
            len(self.fields) * embed_dim + num_dense, hidden, dropout=dropout, batch_norm=batch_norm
        )
        self.head = linear(self.mlp.out_features, 1, bias=False)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        wide = self.linear(ids, values)
        if self.crosses is not None:
            wide = wide + self.crosses(ids, values)
        return wide + self.head(self.mlp(with_dense(self.embedding(ids, values), dense))).squeeze(1)
