"""Wide & Deep's crossed fields."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .._embedding import Weights
from .._field import Field, positions
from .._rows import first_rows

# Saved models depend on these two. Their product leaves room in an int64 for an id of 31 bits.
_PRIME, _MULTIPLIER = 2**31 - 1, 1_583_458_089


class Crosses(Weights):
    """The sum over the crosses of a weight for the tuple of ids, times their values: [B,slots] twice -> [B].

    A tuple's place is its row-major index, or a hash where there are more tuples than buckets. A field with
    several slots enters with each of them.
    """

    def __init__(
        self, fields: Sequence[Field], crosses: Sequence[Sequence[str | int]], buckets: int, sparse: bool
    ) -> None:
        columns = list(accumulate((field.slots for field in fields), initial=0))
        members, tuples = [], []
        for cross in crosses:
            found = positions(fields, cross, "each of crosses")
            if len(found) < 2:
                raise ValueError(f"each of crosses must have two or more fields, got {cross!r}")
            members.append([(columns[n], fields[n].slots, fields[n].size) for n in found])
            tuples.append(math.prod(fields[n].size for n in found))
        tables = [Field("cross", min(count, buckets)) for count in tuples]
        super().__init__(tables, sparse)
        self.members, self.buckets, self.starts = members, buckets, first_rows(tables)
        self.hashed = [count > buckets for count in tuples]

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        rows = torch.cat([self._places(ids, n) + self.starts[n] for n in range(len(self.members))], dim=1)
        if values is not None:
            values = torch.cat([self._products(values, n) for n in range(len(self.members))], dim=1)
        return super().forward(rows, values)

    def _places(self, ids: Tensor, n: int) -> Tensor:
        place = torch.zeros_like(ids[:, :1])
        for column, slots, size in self.members[n]:
            old, new = place.unsqueeze(2), ids[:, None, column : column + slots]
            place = ((old + new) * _MULTIPLIER % _PRIME if self.hashed[n] else old * size + new).flatten(1)
        return place % self.buckets

    def _products(self, values: Tensor, n: int) -> Tensor:
        product = torch.ones_like(values[:, :1])
        for column, slots, _ in self.members[n]:
            product = (product.unsqueeze(2) * values[:, None, column : column + slots]).flatten(1)
        return product
