from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ...nn._layer import positive_sizes, require_rates
from .._checks import require_choice
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import _Layer, checked_sizes, linear
from .._recipe import Recipe
from ._criterion import Criterion
from ._model import CTRModel, with_dense


class FinalNet(CTRModel):
    """FINAL (Zhu et al., 2023): z is the mean of head(block([flat(E); dense])) over one or two blocks.

    A block's layer is [p; q] = W x + b, then [p; p * q], batch norm, ReLU and dropout. In training, two
    blocks each also learn to predict what their mean does: see `loss_with`.

    Args:
        hidden, second_hidden: the widths of each block's layers. With no `second_hidden` there is one block.
        combine: "concat", for which the widths must be even, or "add" for p + p * q
        field_gate: whether the first block takes [E; E * (A E + c)] in place of E. A mixes the fields.
    """

    recipe = Recipe(rate=7e-4, options={"dropout": 0.5, "batch_norm": False})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        hidden: Sequence[int] = (400, 400),
        second_hidden: Sequence[int] = (400,),
        combine: str = "concat",
        field_gate: bool = True,
        dropout: float = 0.1,
        batch_norm: bool = True,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        hidden = positive_sizes(self, "hidden", hidden)
        second_hidden = checked_sizes(second_hidden, "second_hidden")
        require_choice(self, "combine", combine, ("concat", "add"))
        require_rates(self, dropout=dropout)
        for name, sizes in (("hidden", hidden), ("second_hidden", second_hidden)):
            if combine == "concat" and any(size % 2 for size in sizes):
                raise self._error(f'{name} must have even sizes with combine="concat", got {sizes}')
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.gate = _FieldGate(len(self.fields)) if field_gate else None
        flat = len(self.fields) * embed_dim
        width = (2 * flat if field_gate else flat) + num_dense
        self.block = _FactorizedBlock(width, hidden, combine, dropout, batch_norm)
        self.second_block = (
            _FactorizedBlock(flat + num_dense, second_hidden, combine, dropout, batch_norm)
            if second_hidden
            else None
        )

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        first, second = self._logits_of_blocks(ids, values, dense)
        return first if second is None else (first + second) / 2

    def loss_with(
        self, criterion: Criterion, ids: Tensor, values: Tensor | None = None, dense: Tensor | None = None
    ) -> Tensor:
        """With two blocks, each one's loss against the model's own prediction is added."""
        first, second = self._logits_of_blocks(self._checked_ids(ids, values, dense), values, dense)
        if second is None:
            return criterion(first)
        mean = (first + second) / 2
        return criterion(mean) + criterion(first, teacher=mean) + criterion(second, teacher=mean)

    def _logits_of_blocks(
        self, ids: Tensor, values: Tensor | None, dense: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        e = self.embedding(ids, values)
        first = self.block(with_dense(e if self.gate is None else self.gate(e), dense))
        return first, None if self.second_block is None else self.second_block(with_dense(e, dense))


class _FieldGate(nn.Module):
    """[B,F,D] -> [B,2F,D]. Every gate starts at 1."""

    def __init__(self, num_fields: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(num_fields, num_fields))
        self.bias = nn.Parameter(torch.ones(num_fields))

    def forward(self, e: Tensor) -> Tensor:
        return torch.cat([e, e * (self.weight @ e + self.bias.unsqueeze(1))], dim=1)


class _FactorizedBlock(nn.Module):
    """[B,width] -> logits, [B]."""

    def __init__(
        self, width: int, hidden: Sequence[int], combine: str, dropout: float, batch_norm: bool
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                _Layer(_Factorized(before, size, combine), size, dropout, batch_norm)
                for before, size in pairwise((width, *hidden))
            )
        )
        self.head = linear(hidden[-1], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)).squeeze(1)


class _Factorized(nn.Module):
    def __init__(self, in_features: int, out_features: int, combine: str) -> None:
        super().__init__()
        self.combine = combine
        self.factors = linear(in_features, out_features if combine == "concat" else 2 * out_features)

    def forward(self, x: Tensor) -> Tensor:
        p, q = self.factors(x).chunk(2, dim=1)
        return torch.cat([p, p * q], dim=1) if self.combine == "concat" else torch.addcmul(p, p, q)
