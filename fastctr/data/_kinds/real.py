from dataclasses import dataclass

import numpy as np

from ...models._field import Field
from .._table import Rows
from .base import Block, Column, strict_numbers
from .numeric import LIMIT, Scaled, moments
from .quantiles import quantile_edges, quantile_ids

_OUTLIERS = 0.005  # the share of rows at each end that has no say in the scale


@dataclass(kw_only=True)
class Real(Scaled):
    """Two slots: id 0 times the scaled number, for a trend, and its bucket, for any other shape."""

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
        return cls(
            name=column.name, missing=column.missing, mean=mean, deviation=deviation, limit=LIMIT, edges=edges
        )

    def encode(self, rows: Rows) -> Block:
        texts, places = rows.cells(self.name)
        x = strict_numbers(self.name, texts, self.missing)
        ids = np.stack([np.zeros(len(x), np.int32), 1 + quantile_ids(x, self.edges)], 1)
        return Block(ids[places], np.stack([self.scaled(x), np.ones(len(x))], 1)[places])

    def fields(self) -> list[Field]:
        return [Field(self.name, 3 + len(self.edges), 2)]

    def weighted(self) -> bool:
        return True

    def summary(self) -> str:
        return f"{super().summary()}, {len(self.edges) + 1} buckets"
