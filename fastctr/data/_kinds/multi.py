from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import Texts, as_numpy, kept, matching, text, utf8
from .._cells import JOINT, Spelling, canonical, items
from .._table import Counts, Rows, Table
from .base import Block, Column, Feature
from .tokens import Bag, places_within


@dataclass(kw_only=True)
class Multi(Bag):
    """The cell's items, each with the value 1/n. A cell with none has the one token ""."""

    kind = "multi"
    separator: str

    @classmethod
    def recognises(cls, column: Column) -> bool:
        return matching(column.sample, f".*[|{JOINT}].*").mean() > 0.25

    @classmethod
    def fit(cls, column: Column) -> "Multi":
        most = column.options.max_slots
        feature = cls(
            name=column.name, buckets=column.buckets, separator=column.separator, slots=most, max_slots=most
        )
        feature.learn(feature.count(column.table), column.options.min_count)
        return feature

    def count(self, table: Table) -> Counts:
        parts = []
        for rows in table._rows():
            texts, counts = Counts.of_cells(rows.cells(self.name))
            tokens, owners = self._tokens(texts, table._spelling)
            parts.append(Counts.of(tokens, counts[owners] * (places_within(owners) < self.max_slots)))
        return Counts.merged(parts)

    def encode(self, rows: Rows) -> Block:
        texts, places = rows.cells(self.name)
        tokens, owners = self._tokens(texts, rows.table._spelling)
        distinct, lengths = tokens.dictionary_encode(), np.bincount(owners)
        ids, held = self.ids(distinct.dictionary)[as_numpy(distinct.indices)], lengths.clip(max=self.slots)
        ids, values = (array[places] for array in self.spread(owners, len(texts), ids, 1 / held[owners]))
        dropped = {self.name: int((lengths - held)[places].sum())}
        return Block(ids, values, unknown=self.unknown(ids[values != 0]), dropped=dropped)

    def sized_for(self, tables: Sequence[Table]) -> Feature:
        parts = (rows.cells(self.name).texts for table in tables for rows in table._rows())
        lengths = (np.bincount(self._tokens(texts, lambda same: same)[1]).max() for texts in parts)
        return self.with_room_for(int(max(lengths, default=1)))

    def list_sources(self) -> dict[str, dict[str, Any]]:
        return {self.name: {"separator": self.separator}}

    def summary(self) -> str:
        return f"{super().summary()}, up to {self.max_slots} a row"

    def _tokens(self, texts: Texts, spelling: Spelling) -> tuple[Texts, np.ndarray]:
        """And the place in `texts` of each."""
        tokens, owners = filled_items(texts, self.separator, spelling)
        bare = np.flatnonzero(np.bincount(owners, minlength=len(texts)) == 0)
        if not len(bare):
            return tokens, owners
        tokens = pa.concat_arrays([tokens, pa.repeat(text(""), len(bare))])
        owners = np.concatenate([owners, bare])
        order = owners.argsort(kind="stable")
        return tokens.take(order), owners[order]


def filled_items(texts: Texts, separator: str, spelling: Spelling) -> tuple[Texts, np.ndarray]:
    """The cells' items that are not empty, in order, and the place in `texts` of each."""
    if spelling is canonical and b"[" in utf8(texts)[0]:  # Spark's list of one word
        texts = pc.replace_substring_regex(texts, r"^\[([\w.-]+)\]$", r"\1")
    tokens, owners = items(texts, separator)
    filled = as_numpy(pc.not_equal(tokens, text("")))
    return spelling(kept(tokens, filled)), owners[filled]
