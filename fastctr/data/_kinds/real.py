from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...models._field import Field
from .._table import Counts, Rows, Table
from .base import Block, Column, Feature, row_numbers, strict_numbers
from .numeric import LIMIT, Scaled, moments
from .quantiles import Quantiles, quantile_edges
from .tokens import Tokens

_OUTLIERS = 0.005  # the share of rows at each end that has no say in the scale


@dataclass(kw_only=True)
class Real(Scaled, Tokens):
    """Two slots: one id times the scaled number, for a trend, and its bucket, for any other shape.

    Values that repeat a lot may be codes, as 250.01 is. A third slot then has their own ids.
    """

    kind = "real"
    edges: list[float]

    @classmethod
    def recognises(cls, column: Column) -> bool:
        return bool((column.sample_numbers % 1).any())

    @classmethod
    def fit(cls, column: Column) -> "Real":
        x = strict_numbers(column.name, column.texts, column.missing)
        order = x.argsort()[: np.count_nonzero(~np.isnan(x))]
        usual = x
        if len(order):
            rows = column.counts[order].cumsum()
            low, high = x[order[np.searchsorted(rows, rows[-1] * np.array([_OUTLIERS, 1 - _OUTLIERS]))]]
            usual = x.clip(low, high) if low < high else x
        (mean, deviation), edges = moments(column, usual), quantile_edges(x, column.counts)
        scale: dict[str, Any] = {"mean": mean, "deviation": deviation, "limit": LIMIT}
        feature = cls(name=column.name, missing=column.missing, edges=edges, **scale)
        if len(edges) + 2 < len(column.texts) < column.counts.sum() / 10:
            feature.learn(Counts(column.texts, column.counts), column.options.min_count)
        return feature

    @cached_property
    def quantiles(self) -> Quantiles:
        return Quantiles(self.edges, self._own_ids + 1)

    @property
    def other_ids(self) -> int:
        return len(self.edges) + 3

    def grown(self, table: Table, min_count: int) -> Feature:
        return super().grown(table, min_count) if self.vocabulary else self

    def encode(self, rows: Rows) -> Block:
        x, places = row_numbers(rows, self.name, self.missing)
        shape = (len(places), 3 if self.vocabulary else 2)
        ids, values = np.empty(shape, np.int32), np.ones(shape, np.float32)
        ids[:, 0], values[:, 0] = self._own_ids, self.scaled(x)[places]
        ids[:, 1] = self.quantiles.ids(x)[places]
        if self.vocabulary:
            cells = rows.cells(self.name)
            ids[:, 2] = self.ids(cells.texts)[cells.places]
        return Block(ids, values)

    def fields(self) -> list[Field]:
        if self.vocabulary:
            return [Field(self.name, self.field_size, 3)]
        return [Field(self.name, self.other_ids, 2)]

    def weighted(self) -> bool:
        return True

    def vocabulary_slots(self) -> list[int]:
        return [2] if self.vocabulary else []

    def summary(self) -> str:
        own_ids = f", {Tokens.summary(self)}" if self.vocabulary else ""
        return f"{super().summary()}, {len(self.edges) + 1} buckets{own_ids}"

    @property
    def _own_ids(self) -> int:
        return self.size if self.vocabulary else 0
