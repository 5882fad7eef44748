from dataclasses import dataclass

import numpy as np

from ...models._field import Field
from .._table import Rows
from .base import Block, Column, Feature, row_numbers, strict_numbers


def log_buckets(x: np.ndarray) -> np.ndarray:
    """floor(2 ln x), where x is above 0."""
    return np.floor(2 * np.log(np.where(x > 0, x, 1))).astype(np.int64)


@dataclass(kw_only=True)
class Bucketed(Feature):
    """Ids 0, 1 and 2 are missing, negative and zero. Then comes floor(2 ln x), held from `low` to `high`."""

    kind = "bucketed"
    missing: list[str]
    low: int
    high: int

    @classmethod
    def fit(cls, column: Column) -> "Bucketed":
        x = strict_numbers(column.name, column.texts, column.missing)
        seen = log_buckets(x[x > 0]).tolist() or [0]
        return cls(name=column.name, missing=column.missing, low=min(seen), high=max(seen))

    def encode(self, rows: Rows) -> Block:
        x, places = row_numbers(rows, self.name, self.missing)
        positive = 3 + log_buckets(x).clip(self.low, self.high) - self.low
        return Block(np.where(x > 0, positive, (x < 0) + 2 * (x == 0))[places, None])

    def number_sources(self) -> list[str]:
        return [self.name]

    def fields(self) -> list[Field]:
        return [Field(self.name, 4 + self.high - self.low)]

    def summary(self) -> str:
        return f"{self.fields()[0].size} ids"
