from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...nn._layer import xavier_
from .._checks import require_choice, require_sizes
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class DCNv2(CTRModel):
    """DCN V2 (Wang et al., 2021): L steps x <- x + x_0 * f(x) from x_0 = [flat(E); dense], and an MLP.

    f(x) is W x + b unless `rank` is given.

    Args:
        cross_layers: L
        rank: makes f(x) = U V x + b, where V has so many rows
        experts: with `rank`, makes f(x) = b + the sum over so many experts of g_e U_e tanh(C_e tanh(V_e x)).
            g = softmax(G x), with one G for all steps.
        structure: "parallel" is z = head([x_L; MLP(x_0)]), and "stacked" is z = head(MLP(x_L))
    """

    recipe = Recipe(
        table_rate=0.01,
        rate=7e-4,
        options={"cross_layers": 2, "hidden": (400, 400), "dropout": 0.5, "batch_norm": False},
    )

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        cross_layers: int = 3,
        rank: int | None = None,
        experts: int | None = None,
        structure: str = "parallel",
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.0,
        batch_norm: bool = True,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        require_sizes(self, cross_layers=cross_layers)
        require_choice(self, "structure", structure, ("parallel", "stacked"))
        if rank is not None:
            require_sizes(self, rank=rank)
        if experts is not None:
            require_sizes(self, experts=experts)
            if rank is None:
                raise self._error("experts needs rank, the width of each expert")
        self.structure = structure
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        width = len(self.fields) * embed_dim + num_dense
        self.cross = nn.ModuleList(_step(width, rank, experts) for _ in range(cross_layers))
        self.gate = None if experts is None else linear(width, experts, bias=False)
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = linear(self.mlp.out_features + (width if structure == "parallel" else 0), 1)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        x = first = with_dense(self.embedding(ids, values), dense)
        for step in self.cross:
            f = step(x) if self.gate is None else step(x, self.gate(x).softmax(1))
            x = torch.addcmul(x, first, f)
        x = self.mlp(x) if self.structure == "stacked" else torch.cat([x, self.mlp(first)], dim=1)
        return self.head(x).squeeze(1)


def _step(width: int, rank: int | None, experts: int | None) -> nn.Module:
    """f."""
    if rank is None:
        return linear(width, width)
    return _LowRank(width, rank) if experts is None else _Mixture(width, rank, experts)


class _LowRank(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = linear(width, rank, bias=False), linear(rank, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.up(self.down(x))


class _Mixture(nn.Module):
    """`down` holds all the V_e and `up` all the U_e, so that no expert has a [B,width] result of its own."""

    def __init__(self, width: int, rank: int, experts: int) -> None:
        super().__init__()
        self.down, self.up = linear(width, experts * rank, bias=False), linear(experts * rank, width)
        self.core = nn.Parameter(torch.empty(experts, rank, rank))
        xavier_(self.core, fans=(rank, rank))

    def forward(self, x: Tensor, gates: Tensor) -> Tensor:
        h = self.down(x).tanh().reshape(-1, *self.core.shape[:2])
        h = torch.einsum("ben,emn->bem", h, self.core).tanh()
        return self.up((gates.unsqueeze(2) * h).flatten(1))
