"""Wide & Deep's crossed fields."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .._embedding import FieldTable, LinearWeights
from .._field import Field, positions

# Saved models depend on these two. Their product leaves room in an int64 for an id of 31 bits.
_PRIME, _MULTIPLIER = 2**31 - 1, 1_583_458_089
# With more tuples to a bucket than this, the mean of their weights says little about any one of them.
_MOST_TUPLES_A_BUCKET = 8


class Crosses(LinearWeights):
    """The sum over the crosses of a weight for the tuple of ids, times their values: [B,slots] twice -> [B].

    A tuple's place is its row-major index, or a hash where there are more tuples than buckets. A field with
    several slots enters with each of them.
    """

    def __init__(
        self, fields: Sequence[Field], crosses: Sequence[Sequence[str | int]], buckets: int, sparse: bool
    ) -> None:
        members = []
        for cross in crosses:
            members.append(positions(fields, cross, "each of crosses"))
            if len(members[-1]) < 2:
                raise ValueError(f"each of crosses must have two or more fields, got {cross!r}")
        shapes = [[fields[member].size for member in cross] for cross in members]
        lengths = [min(math.prod(shape), buckets) for shape in shapes]
        super().__init__(fields, sparse, length=sum(lengths))
        self.members, self.shapes, self.lengths, self.buckets = members, shapes, lengths, buckets
        self.hashed = [math.prod(shape) > buckets for shape in shapes]
        self.starts = list(accumulate(lengths, initial=0))
        self.columns = list(accumulate(self.slots, initial=0))

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        self._offsets.check_layout(self, ids, values)
        ids, crosses = ids.long(), range(len(self.members))
        self._offsets.check_range(ids)  # a bad id still has a place in this table, so the lookup cannot tell
        rows = torch.cat([self._places(self._members_of(ids, n), n) + self.starts[n] for n in crosses], dim=1)
        if values is not None:
            values = torch.cat([_products(self._members_of(values, n)) for n in crosses], dim=1)
        return self._scaled(rows, values).sum((1, 2))

    def _members_of(self, slots: Tensor, n: int) -> list[Tensor]:
        """The columns of each field of cross n."""
        return [slots[:, self.columns[member] : self.columns[member + 1]] for member in self.members[n]]

    def _places(self, members: Sequence[Tensor], n: int) -> Tensor:
        """The place within cross n of each tuple that takes one id from each member, in row-major order."""
        place = torch.zeros_like(members[0][:, :1])
        for ids, size in zip(members, self.shapes[n], strict=True):
            old, new = place.unsqueeze(2), ids.unsqueeze(1)
            place = ((old + new) * _MULTIPLIER % _PRIME if self.hashed[n] else old * size + new).flatten(1)
        return place % self.buckets

    @torch.no_grad()
    def _grow_from(self, earlier: FieldTable) -> None:
        """A tuple with a new id starts from the weight of that tuple with id 0 in the new id's place.

        A hash does not depend on the fields' sizes, so a cross that was hashed already is copied as it is.
        """
        self._require_grown_from(earlier)
        assert isinstance(earlier, Crosses)
        if (earlier.members, earlier.buckets) != (self.members, self.buckets):
            raise ValueError(
                f"the earlier table must have the crosses {self.members} in {self.buckets} buckets, "
                f"got {earlier.members} in {earlier.buckets}"
            )
        earlier_weights = earlier.weight[:, 0].to(self.weight).split(earlier.lengths)
        for n, weights in enumerate(self.weight[:, 0].split(self.lengths)):
            if earlier.hashed[n]:
                weights.copy_(earlier_weights[n])
                continue
            known = earlier_weights[n].view(earlier.shapes[n])
            if not self.hashed[n]:
                weights.copy_(_grown(known, self.shapes[n]).flatten())
                continue
            weights.zero_()
            if math.prod(self.shapes[n]) <= _MOST_TUPLES_A_BUCKET * self.buckets:
                self._hash_into(weights, _grown(known, self.shapes[n]), n)
            self._hash_into(weights, known, n)  # last, so that no new tuple disturbs a known one

    def _hash_into(self, buckets: Tensor, weights: Tensor, n: int) -> None:
        """Set each bucket that a tuple of `weights`, which has an axis for each field, falls in.

        Tuples that collide get their mean. A weight of zero was never trained, and does not count.
        """
        places = self._places([torch.arange(size, device=buckets.device)[None] for size in weights.shape], n)[
            0
        ]
        weights = weights.flatten()
        trained = weights != 0
        buckets[places] = 0
        buckets.scatter_reduce_(0, places[trained], weights[trained], "mean", include_self=False)


def _products(members: Sequence[Tensor]) -> Tensor:
    product = torch.ones_like(members[0][:, :1])
    for values in members:
        product = (product.unsqueeze(2) * values.unsqueeze(1)).flatten(1)
    return product


def _grown(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """`weights` with each axis lengthened to `shape` by copies of its entry 0."""
    for axis, size in enumerate(shape):
        ids = torch.arange(size, device=weights.device)
        weights = weights.index_select(axis, ids.masked_fill(ids >= weights.shape[axis], 0))
    return weights
