from dataclasses import dataclass
from typing import Any

import numpy as np

from ...models._field import Field
from .._table import Counts, Rows, Table
from .base import Block, Column, Feature, strict_numbers
from .numeric import LIMIT, Scaled, moments
from .quantiles import quantile_edges, quantile_ids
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

    @property
    def other_ids(self) -> int:
        return len(self.edges) + 3

    def grown(self, table: Table, min_count: int) -> Feature:
        return super().grown(table, min_count) if self.vocabulary else self

    def encode(self, rows: Rows) -> Block:
        texts, places = rows.cells(self.name)
        x, first = strict_numbers(self.name, texts, self.missing), self._own_ids
        ids = [np.full(len(x), first), first + 1 + quantile_ids(x, self.edges)]
        values = [self.scaled(x), np.ones(len(x))]
        if self.vocabulary:
            ids, values = [*ids, self.ids(texts)], [*values, np.ones(len(x))]
        return Block(
            np.stack(ids, 1).astype(np.int32)[places], np.stack(values, 1).astype(np.float32)[places]
        )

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
