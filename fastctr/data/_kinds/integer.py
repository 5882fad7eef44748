from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from ...models._field import Field
from .._arrow import matching, text
from .._cells import absent, numbers_and_gaps
from .._table import Counts, Rows, Table
from .base import Block, Column
from .quantiles import Quantiles, quantile_edges
from .tokens import Tokens

FEW = 20  # so few different values are as well served by an id each


@dataclass(kw_only=True)
class Integer(Tokens):
    """Two slots, since integers may be ids or a quantity: the cell's own id, and its bucket.

    A word has an id too, and the bucket of the missing cells.
    """

    kind = "integer"
    missing: list[str]
    edges: list[float]

    @classmethod
    def recognises(cls, column: Column) -> bool:
        return len(column.sample_numbers) > FEW and not matching(column.sample, r"\d{16,}").any()

    @classmethod
    def fit(cls, column: Column) -> "Integer":
        feature = cls(
            name=column.name, missing=column.missing, edges=quantile_edges(column.numbers, column.counts)
        )
        tokens = pc.if_else(column.absent, text(""), column.texts)
        feature.learn(Counts.of(tokens, column.counts), column.options.min_count)
        return feature

    @cached_property
    def quantiles(self) -> Quantiles:
        return Quantiles(self.edges, self.size)

    @property
    def other_ids(self) -> int:
        return len(self.edges) + 2

    def count(self, table: Table) -> Counts:
        texts, rows = table._counts(self.name)
        return Counts.of(pc.if_else(absent(texts, self.missing), text(""), texts), rows)

    def encode(self, rows: Rows) -> Block:
        texts, places = rows.cells(self.name)
        x, gone = numbers_and_gaps(texts, self.missing)
        own = self.ids(pc.if_else(gone, text(""), texts))
        ids = np.stack([own, self.quantiles.ids(x)], 1).astype(np.int32)[places]
        return Block(ids, unknown=self.unknown(ids[:, 0]))

    def number_sources(self) -> list[str]:
        return [self.name]

    def fields(self) -> list[Field]:
        return [Field(self.name, self.field_size, 2)]

    def summary(self) -> str:
        return f"{super().summary()}, {len(self.edges) + 1} buckets"
