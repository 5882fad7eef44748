from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

from ...nn._layer import xavier_
from .._checks import require_choice
from .._embedding import FieldAware, FieldEmbedding, FieldTable
from .._field import Field, Fields, positions
from .._indices import WithIndices
from .._mlp import MLP, BatchNorm, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense

_Pairs = Sequence[tuple[int, int]]


class ONN(CTRModel):
    """Operation-aware neural network (Yang et al., 2019): z = head(MLP(BN([flat(E); products; dense]))).

    A pair's product is op(e_ij, e_ji): besides its e_i, an id has a vector for each operation and partner j.
    Batch norm follows the ReLU. A table's places for e_ii and for pairs that are left out are unused.

    Args:
        operation: "inner" is <a, b>, "outer" a^T K_ij b, and "subnetwork" u_ij . ReLU(W_ij [a; b] + b_ij).
            "inner+outer" gives both scalars. Only "inner" is fused: the others hold each pair's vectors.
        user_fields, item_fields: by name or position. Keep only the pairs of a user field and an item field.
            If just one list is given, the other is all the remaining fields.
    """

    recipe = Recipe(rate=5e-4, options={"embed_dim": 4, "dropout": 0.5, "batch_norm": False})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        operation: str = "inner",
        user_fields: Sequence[str | int] | None = None,
        item_fields: Sequence[str | int] | None = None,
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.0,
        batch_norm: bool = True,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense, min_fields=2)
        require_choice(self, "operation", operation, ("inner", "outer", "subnetwork", "inner+outer"))
        pairs = list(combinations(range(len(self.fields)), 2))
        restricted = user_fields is not None or item_fields is not None
        if restricted:
            users, items = self._sides(user_fields, item_fields)
            pairs = [(i, j) for i, j in pairs if {i, j} & users and {i, j} & items]
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.products = nn.ModuleDict()
        for name in operation.split("+"):
            if name == "inner":
                self.products[name] = FieldAware(
                    self.fields, embed_dim, init_std, sparse, pairs if restricted else None
                )
            else:
                kind = _Outer if name == "outer" else _Subnetwork
                self.products[name] = kind(self.fields, embed_dim, init_std, sparse, pairs)
        width = len(self.fields) * embed_dim + len(self.products) * len(pairs) + num_dense
        self.norm = BatchNorm(width) if batch_norm else nn.Identity()
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm, norm_after_relu=True)
        self.head = linear(self.mlp.out_features, 1)

    def _sides(
        self, user_fields: Sequence[str | int] | None, item_fields: Sequence[str | int] | None
    ) -> tuple[set[int], set[int]]:
        every = set(range(len(self.fields)))
        users = set(positions(self.fields, () if user_fields is None else user_fields, "user_fields"))
        items = (
            every - users if item_fields is None else set(positions(self.fields, item_fields, "item_fields"))
        )
        if user_fields is None:
            users = every - items
        if both := users & items:
            raise self._error(f"field {self.fields[min(both)].name!r} is in both user_fields and item_fields")
        if not users or not items:
            raise self._error(f"pairs need a user field and an item field, got {len(users)} and {len(items)}")
        return users, items

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        copies = self.embedding(ids, values).flatten(1)
        f = torch.cat([copies, *[product(ids, values) for product in self.products.values()]], dim=1)
        return self.head(self.mlp(self.norm(with_dense(f, dense)))).squeeze(1)


class _PartnerEmbedding(FieldTable):
    """A table whose row holds an id's vectors for all fields, side by side: [B,slots] twice -> [B,F,F*D]."""

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        return self._summed_by_field(ids, values)


class _PairVectors(WithIndices):
    """The base of the products that need both vectors of each pair."""

    operands: Tensor

    def __init__(
        self, fields: Sequence[Field], embed_dim: int, init_std: float, sparse: bool, pairs: _Pairs
    ) -> None:
        super().__init__()
        self.num_fields, self.embed_dim, self.num_pairs = len(fields), int(embed_dim), len(pairs)
        self.embedding = _PartnerEmbedding(fields, embed_dim, init_std, sparse, vectors=len(fields))
        operands = [a * len(fields) + b for i, j in pairs for a, b in ((i, j), (j, i))]
        self._register_indices(operands=operands)

    def vectors(self, ids: Tensor, values: Tensor | None) -> Tensor:
        """[e_ij; e_ji] for each pair, [B,P,2D]."""
        e = self.embedding(ids, values).reshape(-1, self.num_fields**2, self.embed_dim)
        return e.index_select(1, self.operands).reshape(-1, self.num_pairs, 2 * self.embed_dim)


class _Outer(_PairVectors):
    def __init__(
        self, fields: Sequence[Field], embed_dim: int, init_std: float, sparse: bool, pairs: _Pairs
    ) -> None:
        super().__init__(fields, embed_dim, init_std, sparse, pairs)
        self.weight = nn.Parameter(torch.empty(len(pairs), embed_dim, embed_dim))
        xavier_(self.weight, fans=(embed_dim, embed_dim))

    def forward(self, ids: Tensor, values: Tensor | None) -> Tensor:
        a, b = self.vectors(ids, values).split(self.embed_dim, dim=2)
        return (a * torch.einsum("pmn,bpn->bpm", self.weight, b)).sum(2)


class _Subnetwork(_PairVectors):
    def __init__(
        self, fields: Sequence[Field], embed_dim: int, init_std: float, sparse: bool, pairs: _Pairs
    ) -> None:
        super().__init__(fields, embed_dim, init_std, sparse, pairs)
        self.weight = nn.Parameter(torch.empty(len(pairs), embed_dim, 2 * embed_dim))
        self.bias = nn.Parameter(torch.zeros(len(pairs), embed_dim))
        self.projection = nn.Parameter(torch.empty(len(pairs), embed_dim))
        xavier_(self.weight, fans=(2 * embed_dim, embed_dim))
        xavier_(self.projection, fans=(embed_dim, 1))

    def forward(self, ids: Tensor, values: Tensor | None) -> Tensor:
        hidden = torch.einsum("pmn,bpn->bpm", self.weight, self.vectors(ids, values)) + self.bias
        return (hidden.relu() * self.projection).sum(2)
