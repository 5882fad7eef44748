import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...models._field import Field
from .._arrow import Texts, as_numpy, kept, matching
from .._cells import JOINT, Spelling
from .._table import Counts, Rows, Table
from .base import Block, Column, Feature
from .multi import filled_items
from .tokens import Tokens, places_within

_OTHER_SEPARATORS = "^,; "


@dataclass(kw_only=True)
class History(Feature):
    """The last `slots` of a cell's items, in order, each with the value 1/n and its id in `candidate`.

    The slots to spare come after them, with id 0 and value 0. A cell with no item has only those.
    """

    kind = "sequence"
    candidate: str
    separator: str
    slots: int
    max_slots: int

    def __post_init__(self) -> None:
        self._owner: Tokens  # the candidate's feature, which `among` gives it

    @classmethod
    def fit_to(cls, column: Column, candidate: str, infer_separator: bool) -> "History":
        separator = _separator(column, candidate) if infer_separator else column.separator
        most = column.options.max_slots
        return cls(name=column.name, candidate=candidate, separator=separator, slots=most, max_slots=most)

    def among(self, features: Mapping[str, Feature]) -> Feature:
        linked, owner = copy.copy(self), features[self.candidate]
        if not isinstance(owner, Tokens):
            raise TypeError(f"{self.candidate!r} has no vocabulary")
        linked._owner = owner
        return linked

    def lent_tokens(self, table: Table) -> dict[str, Counts]:
        parts = []
        for rows in table._rows():
            texts, counts = Counts.of_cells(rows.cells(self.name))
            tokens, owners = self._last_items(texts, table._spelling, self.max_slots)
            parts.append(Counts.of(tokens, counts[owners]))
        return {self.candidate: Counts.merged(parts)}

    def encode(self, rows: Rows) -> Block:
        texts, places = rows.cells(self.name)
        tokens, owners = self._last_items(texts, rows.table._spelling, self.slots)
        distinct, entries = tokens.dictionary_encode(), (owners, places_within(owners))
        ids, values = (np.zeros((len(texts), self.slots), dtype) for dtype in (np.int32, np.float32))
        ids[entries] = self._owner.ids(distinct.dictionary)[as_numpy(distinct.indices)]
        values[entries] = 1 / np.bincount(owners)[owners]
        ids, values = ids[places], values[places]
        return Block(ids, values, unknown={self.name: sum(self._owner.unknown(ids[values != 0]).values())})

    def sized_for(self, tables: Sequence[Table]) -> Feature:
        longest = 1
        for rows in (rows for table in tables for rows in table._rows()):
            owners = self._last_items(rows.cells(self.name).texts, lambda same: same, self.max_slots)[1]
            longest = int(np.bincount(owners).max(initial=longest))
        resized = copy.copy(self)
        resized.slots = longest
        return resized

    def fields(self) -> list[Field]:
        return [Field(self.name, self._owner.field_size, self.slots, sequence_of=self.candidate)]

    def list_sources(self) -> dict[str, dict[str, Any]]:
        return {self.name: {"separator": self.separator}}

    def weighted(self) -> bool:
        return True

    def vocabulary_slots(self) -> list[int]:
        return list(range(self.slots)) if self._owner.vocabulary_slots() else []

    def summary(self) -> str:
        split = "" if self.separator == "|" else f", split at {self.separator!r}"
        return f"the last {self.max_slots} values, with the ids of {self.candidate}{split}"

    def _last_items(self, texts: Texts, spelling: Spelling, most: int) -> tuple[Texts, np.ndarray]:
        """And the place in `texts` of each."""
        tokens, owners = filled_items(texts, self.separator, spelling)
        recent = np.bincount(owners)[owners] - places_within(owners) <= most
        return kept(tokens, recent), owners[recent]


def _separator(column: Column, candidate: str) -> str:
    """The usual one, unless no cell has it and some have another that no candidate has."""

    def is_in(texts: Texts, marks: str) -> bool:
        return bool(matching(texts, f".*[{re.escape(marks)}].*").any())

    if is_in(column.texts, column.separator + JOINT):
        return column.separator
    candidates = column.table._counts(candidate, whole=False).texts
    found = (mark for mark in _OTHER_SEPARATORS if is_in(column.texts, mark) and not is_in(candidates, mark))
    return next(found, column.separator)
