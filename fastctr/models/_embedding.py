"""The tables. A CTR model's holds one field after another, and takes ids counted within each field.

Each is an `nn.Embedding` with no other parameter: DistributedDataParallel expects sparse gradients from all
the parameters of such a module, and from no others.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..ops._dispatch import _mode, transformed
from ..ops._step.eager import in_huge_pages, on_kernels
from ..ops._step.field_lookup import Layout, field_lookup
from ..reference._lookup import lookup
from ._checks import is_size
from ._field import Field, Fields, as_fields, position, row_counts
from ._indices import WithIndices, indices_follow_the_weights
from ._offsets import FieldOffsets


class BaseEmbedding(nn.Embedding):
    """`length` rows, each with `vectors` embeddings side by side."""

    def __init__(self, length: int, embed_dim: int, init_std: float, sparse: bool, vectors: int = 1) -> None:
        if not is_size(embed_dim):
            raise ValueError(f"embed_dim must be an integer of at least 1, got {embed_dim!r}")
        if not isinstance(init_std, float | Real):
            raise ValueError(f"init_std must be a number, got {init_std!r}")
        if not init_std >= 0:
            raise ValueError(f"init_std must not be negative, got {init_std}")
        self.embed_dim, self.init_std = int(embed_dim), init_std
        super().__init__(int(length), vectors * self.embed_dim, sparse=sparse)

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # where the draw would import torch's compiler, which takes a second
            nn.init.normal_(in_huge_pages(self.weight), std=self.init_std)

    def _sparse_now(self) -> bool:
        """Not in inference, so that it compiles whole, nor under `torch.func`, which has no rule for it."""
        return self.sparse and torch.is_grad_enabled() and not transformed()

    def _scaled(self, rows: Tensor, values: Tensor | None) -> Tensor:
        """Each slot's value times its row, [B,slots,width]."""
        e = lookup(self.weight, rows, self._sparse_now())
        return e if values is None else e * values.to(e.dtype).unsqueeze(2)


class FieldTable(BaseEmbedding):
    """The base of the CTR tables. It has a row for each id of each field, unless `length` is given.

    Attributes:
        sizes: the rows of each field's own, which a sequence that shares its candidate's lacks
        slots: how many neighbouring slots go into each sum
    """

    def __init__(
        self,
        fields: Fields,
        embed_dim: int,
        init_std: float,
        sparse: bool,
        vectors: int = 1,
        length: int | None = None,
    ) -> None:
        self.fields = as_fields(fields)
        if not self.fields:
            raise ValueError("fields must number at least 1, got 0")
        stored = self._stored_fields()
        self.sizes, self.slots = row_counts(stored), self._summed_slots()
        # Neighbouring fields with equal slots are summed together: (fields, slots) for each such run.
        self.runs = [(len(list(run)), slots) for slots, run in groupby(self.slots)]
        super().__init__(sum(self.sizes) if length is None else length, embed_dim, init_std, sparse, vectors)
        self._offsets = FieldOffsets(stored)
        self.register_load_state_dict_post_hook(indices_follow_the_weights)

    def _stored_fields(self) -> Sequence[Field]:
        """The fields by which the rows are laid out."""
        return self.fields

    def _summed_slots(self) -> list[int]:
        return [field.slots for field in self.fields]

    def _rows(self, ids: Tensor, values: Tensor | None) -> Tensor:
        self._offsets.check_layout(self, ids, values)
        return self._offsets(ids)

    def _summed_by_field(self, ids: Tensor, values: Tensor | None) -> Tensor:
        """The sum over each field's slots of value times row, [B,F,width]."""
        if self._has_kernel(ids, values):
            return self._summed_by_kernel(ids, values, self.slots)
        e = self._scaled(self._rows(ids, values), values)
        if self.runs == [(len(self.slots), 1)]:
            return e
        parts = e.split([count * slots for count, slots in self.runs], dim=1)
        sums = [
            part if slots == 1 else part.reshape(-1, count, slots, self.embedding_dim).sum(2)
            for part, (count, slots) in zip(parts, self.runs, strict=True)
        ]
        return torch.cat(sums, dim=1)

    def _has_kernel(self, ids: Tensor, values: Tensor | None) -> bool:
        return on_kernels(self.weight, ids, values) and not _mode.reference

    def _summed_by_kernel(self, ids: Tensor, values: Tensor | None, slots: Sequence[int]) -> Tensor:
        """The same in one pass, for any grouping of the slots."""
        offsets, weight = self._offsets, self.weight
        offsets.check_layout(self, ids, values)
        layout = Layout(offsets.starts, offsets.lasts, slots)
        values = None if values is None else values.to(weight.dtype)
        try:
            return field_lookup(weight, ids.long(), values, layout, self.sparse)
        except IndexError:
            offsets.check_range(ids)  # whose error names the field and the id
            raise

    @torch.no_grad()
    def _grow_from(self, earlier: "FieldTable") -> None:
        """Take the rows of the same table over fields that have since gained ids at their ends.

        A new id starts as a copy of its field's id 0, the unknown id.
        """
        self._require_grown_from(earlier)
        for ours, known in zip(
            self.weight.split(self.sizes), earlier.weight.split(earlier.sizes), strict=True
        ):
            ours[: len(known)].copy_(known)
            ours[len(known) :].copy_(known[:1])

    def _require_grown_from(self, earlier: "FieldTable") -> None:
        if type(earlier) is not type(self):
            raise TypeError(
                f"the earlier table must be a {type(self).__name__}, got {type(earlier).__name__}"
            )
        names, earlier_names = ([field.name for field in table.fields] for table in (self, earlier))
        if names != earlier_names:
            raise ValueError(f"the earlier table must have the fields {names}, got {earlier_names}")
        for field, size in zip(self.fields, earlier.sizes, strict=True):
            if field.size < size:
                raise ValueError(f"field {field.name!r} cannot shrink from {size} ids to {field.size}")
        if earlier.embed_dim != self.embed_dim:
            raise ValueError(
                f"the earlier table must have embed_dim={self.embed_dim}, got {earlier.embed_dim}"
            )


class FieldEmbedding(FieldTable):
    """A vector for each field: the sum over its slots of the value times the id's embedding.

    Args:
        fields: `Field`s, or bare sizes
        init_std: the deviation of the normal distribution that the embeddings start from
        sparse: whether the table's gradient is row-sparse
    """

    def __init__(
        self, fields: Fields, embed_dim: int, *, init_std: float = 0.01, sparse: bool = False
    ) -> None:
        super().__init__(fields, embed_dim, init_std, sparse)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        """ids, counted within each field, and values, both [B,slots] -> [B,F,embed_dim]."""
        return self._summed_by_field(ids, values)


class History(NamedTuple):
    """A sequence's candidate [B,D], its own embeddings [B,T,D], and which are no padding: [B,T], or None."""

    candidate: Tensor
    embeddings: Tensor
    mask: Tensor | None


class SequenceEmbedding(FieldTable, WithIndices):
    """A `FieldEmbedding`, with the same arguments and `weight`, that keeps the slots of a sequence apart.

    Of a sequence's values it reads only which are 0, the padding.
    """

    in_sequence: Tensor

    def __init__(
        self, fields: Fields, embed_dim: int, *, init_std: float = 0.01, sparse: bool = False
    ) -> None:
        super().__init__(fields, embed_dim, init_std, sparse)
        self._register_indices(
            in_sequence=[f.sequence_of is not None for f in self.fields for _ in range(f.slots)]
        )
        self.widths = [1 if f.sequence_of is None else f.slots for f in self.fields]
        self.first_slots = list(accumulate((f.slots for f in self.fields), initial=0))
        self.candidates = {
            n: position(self.fields, f.sequence_of)
            for n, f in enumerate(self.fields)
            if f.sequence_of is not None
        }

    def forward(  # type: ignore[override]
        self, ids: Tensor, values: Tensor | None = None
    ) -> tuple[Tensor, list[History]]:
        """The vectors of the fields that are no sequences, [B,F,embed_dim], and each other's `History`."""
        self._offsets.check_layout(self, ids, values)
        filled = None
        if values is not None:
            filled = values != 0
            values = torch.where(self.in_sequence, filled.to(values.dtype), values)
        parts = self._summed_by_field(ids, values).split(self.widths, dim=1)
        histories = []
        for n, candidate in self.candidates.items():
            mask = None if filled is None else filled[:, self.first_slots[n] : self.first_slots[n + 1]]
            histories.append(History(parts[candidate].squeeze(1), parts[n], mask))
        return torch.cat([part for n, part in enumerate(parts) if n not in self.candidates], dim=1), histories

    def _summed_slots(self) -> list[int]:
        return [n for f in self.fields for n in ([f.slots] if f.sequence_of is None else [1] * f.slots)]


class LinearWeights(FieldTable):
    """The sum of value times weight, with a weight for each id, zero at first: [B,slots] twice -> [B]."""

    def __init__(self, fields: Fields, sparse: bool, length: int | None = None) -> None:
        super().__init__(fields, 1, 0.0, sparse, length=length)

    def _stored_fields(self) -> Sequence[Field]:
        """A sequence has its own weights: having seen an item says something else than being offered it."""
        return [replace(field, sequence_of=None) for field in self.fields]

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        if self._has_kernel(ids, values):
            return self._summed_by_kernel(ids, values, [sum(self.slots)]).view(-1)
        return self._scaled(self._rows(ids, values), values).sum((1, 2))


class LinearTerm(nn.Module):
    """`bias` plus the sum over the slots of the value times the id's weight. All start at zero.

    Args:
        fields: `Field`s, or bare sizes
        sparse: whether the weights' gradient is row-sparse
    """

    def __init__(self, fields: Fields, *, sparse: bool = False) -> None:
        super().__init__()
        self.table = LinearWeights(fields, sparse)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        """ids, counted within each field, and values, both [B,slots] -> [B]."""
        return self.table(ids, values) + self.bias


class FieldAware(FieldTable, WithIndices):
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

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        rows = self._rows(ids, values)
        values = None if values is None else values.to(self.weight.dtype)
        slots = self.slots if max(self.slots) > 1 else None
        return ops.field_aware_inner(self.weight, rows, values, self.pairs, slots, self._sparse_now())
