"""From texts to ids, by a vocabulary or a hash."""

import copy
import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import _C
from ...models._field import Field
from .._arrow import TEXT, Texts, utf8
from .._table import Cells, Counts, Table
from .base import Block, Feature

_Tokens = TypeVar("_Tokens", bound="Tokens")
_Bag = TypeVar("_Bag", bound="Bag")


@dataclass(kw_only=True)
class Tokens(Feature):
    """A token's id is 1 + its place in `vocabulary`, or 0 if it has none.

    With `buckets`, it is the first 15 hexadecimal digits of the MD5 of the token's UTF-8, modulo that.
    The tokens that warm starts have `added` take the last ids of the field, so that no other id moves.
    """

    buckets: int | None = None
    vocabulary: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        """Of the first fit's ids, after which a kind puts its `other_ids`."""
        return self.buckets or 1 + len(self.vocabulary)

    @property
    def other_ids(self) -> int:
        return 0

    @property
    def field_size(self) -> int:
        return self.size + self.other_ids + len(self.added)

    def count(self, table: Table) -> Counts:
        """The tokens of those rows."""
        return table._counts(self.name)

    def learn(self, counts: Counts, min_count: int) -> None:
        if not self.buckets:
            self.vocabulary = _commonest_first(counts, counts.rows >= min_count)

    def grown(self, table: Table, min_count: int) -> Feature:
        return self if self.buckets else self.grown_by(self.count(table), min_count)

    def grown_by(self: _Tokens, counts: Counts, min_count: int) -> _Tokens:
        new = (counts.rows >= min_count) & (self.ids(counts.texts) == 0)
        return replace(self, added=self.added + _commonest_first(counts, new))

    def ids(self, tokens: Texts) -> np.ndarray:
        if self.buckets:
            encoded = tokens.cast(pa.large_binary()).to_pylist()
            digests = b"".join([hashlib.md5(token, usedforsecurity=False).digest() for token in encoded])
            first_digits = (np.frombuffer(digests, ">u8")[::2] >> 4).astype(np.int64)
            return (first_digits % self.buckets).astype(np.int32)
        content, bounds = utf8(tokens)
        return _C.find_texts([self.index], content, bounds[None, :-1], bounds[None, 1:])[0]

    def warm_up(self) -> None:
        _ = self.index

    def unknown(self, ids: np.ndarray) -> dict[str, int]:
        return {} if self.buckets else {self.name: ids.size - int(np.count_nonzero(ids))}

    def one_each(self, cells: Cells) -> Block:
        ids = self.ids(cells.texts).take(cells.places)
        return Block(ids[:, None], unknown=self.unknown(ids))

    def fields(self) -> list[Field]:
        return [Field(self.name, self.field_size)]

    def vocabulary_slots(self) -> list[int]:
        return [] if self.buckets else [0]

    def summary(self) -> str:
        if self.buckets:
            return f"hashed into {self.size:,} ids"
        return f"{self.size + len(self.added):,} ids"

    @cached_property
    def index(self) -> _C.Vocabulary:
        content, bounds = utf8(pa.array(self.vocabulary + self.added, TEXT))
        ids = np.arange(1, len(bounds), dtype=np.int32)
        ids[len(self.vocabulary) :] += self.other_ids
        return _C.Vocabulary(content, bounds[:-1], bounds[1:], ids)

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own index."""
        return {name: value for name, value in vars(self).items() if name != "index"}


@dataclass(kw_only=True)
class Bag(Tokens):
    """Several tokens in a row. The first `slots` are kept, and a slot to spare has id 0 and value 0.

    `sized_for` gives it up to `max_slots`.
    """

    slots: int
    max_slots: int

    def spread(self, owners: np.ndarray, count: int, ids: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        """The ids and the values of entries, in order of their `owners`, as [count, slots]."""
        arrays = [np.zeros((count, self.slots), np.int32), np.zeros((count, self.slots), np.float32)]
        if (owners[1:] > owners[:-1]).all():  # each has at most one
            arrays[0][owners, 0], arrays[1][owners, 0] = ids, values
            return arrays
        places = places_within(owners)
        fits = places < self.slots
        for array, entries in zip(arrays, (ids, values), strict=True):
            array[owners[fits], places[fits]] = entries[fits]
        return arrays

    def with_room_for(self: _Bag, longest: int) -> _Bag:
        resized = copy.copy(self)
        resized.index, resized.slots = self.index, max(1, min(longest, self.max_slots))  # one index for both
        return resized

    def fields(self) -> list[Field]:
        return [Field(self.name, self.field_size, self.slots)]

    def weighted(self) -> bool:
        return True

    def vocabulary_slots(self) -> list[int]:
        return [] if self.buckets else list(range(self.slots))


def _commonest_first(counts: Counts, chosen: np.ndarray) -> list[str]:
    """So that the busy rows of an embedding table lie together."""
    kept = pa.table([counts.texts, counts.rows], ["token", "rows"]).filter(chosen)
    order = pc.sort_indices(kept, [("rows", "descending"), ("token", "ascending")])
    return kept["token"].take(order).to_pylist()


def places_within(owners: np.ndarray) -> np.ndarray:
    """For sorted `owners`, how many earlier entries have each one's owner."""
    counts = np.bincount(owners)
    return np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
