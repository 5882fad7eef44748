"""The tables of the CTR models. Each holds one field after another, and is indexed by the result of `Rows`.

Each is an `nn.Embedding` with no other parameter: DistributedDataParallel expects sparse gradients from all
the parameters of such a module, and from no others.
"""

from collections.abc import Sequence
from itertools import groupby
from numbers import Real

import torch
from torch import Tensor, nn

from .. import ops
from ..ops._dispatch import transformed
from ..reference._lookup import lookup
from ._checks import is_size
from ._field import Field
from ._indices import WithIndices


class Table(nn.Embedding):
    """`vectors` embeddings for each id, side by side in its row."""

    def __init__(
        self, fields: Sequence[Field], embed_dim: int, init_std: float, sparse: bool, vectors: int = 1
    ) -> None:
        if not is_size(embed_dim):
            raise ValueError(f"embed_dim must be an integer of at least 1, got {embed_dim!r}")
        if not isinstance(init_std, float | Real):
            raise ValueError(f"init_std must be a number, got {init_std!r}")
        if not init_std >= 0:
            raise ValueError(f"init_std must not be negative, got {init_std}")
        self.embed_dim, self.init_std, self.slots = int(embed_dim), init_std, [f.slots for f in fields]
        super().__init__(sum(field.size for field in fields), vectors * self.embed_dim, sparse=sparse)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.init_std)

    def _sparse_now(self) -> bool:
        """Not in inference, so that it compiles whole, nor under `torch.func`, which has no rule for it."""
        return self.sparse and torch.is_grad_enabled() and not transformed()

    def _scaled(self, rows: Tensor, values: Tensor | None) -> Tensor:
        """Each slot's value times its row, [B,slots,width]."""
        e = lookup(self.weight, rows, self._sparse_now())
        return e if values is None else e * values.to(e.dtype).unsqueeze(2)


class Embedding(Table):
    """e_i = the sum over field i's slots of value times row: [B,slots] twice -> [B,F,width]."""

    def __init__(
        self, fields: Sequence[Field], embed_dim: int, init_std: float, sparse: bool, vectors: int = 1
    ) -> None:
        super().__init__(fields, embed_dim, init_std, sparse, vectors)
        # Neighbouring fields with equal slots are summed together: (fields, slots) for each such run.
        self.runs = [(len(list(run)), slots) for slots, run in groupby(self.slots)]

    def forward(self, rows: Tensor, values: Tensor | None = None) -> Tensor:
        e = self._scaled(rows, values)
        if self.runs == [(len(self.slots), 1)]:
            return e
        parts = e.split([count * slots for count, slots in self.runs], dim=1)
        sums = [
            part if slots == 1 else part.reshape(-1, count, slots, self.embedding_dim).sum(2)
            for part, (count, slots) in zip(parts, self.runs, strict=True)
        ]
        return torch.cat(sums, dim=1)


class Weights(Table):
    """The sum of value times weight, with a weight for each id, zero at first: [B,slots] twice -> [B]."""

    def __init__(self, fields: Sequence[Field], sparse: bool) -> None:
        super().__init__(fields, 1, 0.0, sparse)

    def forward(self, rows: Tensor, values: Tensor | None = None) -> Tensor:
        return self._scaled(rows, values).sum((1, 2))


class LinearTerm(nn.Module):
    """b + the sum of value times weight."""

    def __init__(self, fields: Sequence[Field], sparse: bool) -> None:
        super().__init__()
        self.table = Weights(fields, sparse)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, rows: Tensor, values: Tensor | None = None) -> Tensor:
        return self.table(rows, values) + self.bias


class FieldAware(Table, WithIndices):
    """<e_ij, e_ji> for all pairs i < j, or for those given: [B,slots] twice -> [B,P]. `weight` is [V,F,D]."""

    pairs: Tensor | None

    def __init__(
        self,
        fields: Sequence[Field],
        embed_dim: int,
        init_std: float,
        sparse: bool,
        pairs: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        super().__init__(fields, embed_dim, init_std, sparse, vectors=len(fields))
        self.weight = nn.Parameter(self.weight.detach().view(-1, len(fields), embed_dim))
        if pairs is None:
            self.pairs = None
        else:
            self._register_indices(pairs=list(zip(*pairs, strict=True)))

    def forward(self, rows: Tensor, values: Tensor | None = None) -> Tensor:
        values = None if values is None else values.to(self.weight.dtype)
        slots = self.slots if max(self.slots) > 1 else None
        return ops.field_aware_inner(self.weight, rows, values, self.pairs, slots, self._sparse_now())
