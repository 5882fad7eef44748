from dataclasses import dataclass

import numpy as np

from ...models._field import Field
from .._table import Rows
from .base import Block, Column, Feature, row_numbers, strict_numbers

LIMIT = 8.0  # deviations


def moments(column: Column, x: np.ndarray) -> tuple[float, float]:
    """The mean and the deviation of a number for each of the column's texts, or NaN."""
    order = np.flatnonzero(~np.isnan(x))
    order = order[x[order].argsort()]  # so that the sums do not depend on the order of the rows
    x, counts = x[order], column.counts[order]
    if not len(x) or x[0] == x[-1]:
        return float(x[0]) if len(x) else 0.0, 1.0
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float(np.average(x, weights=counts))
        deviation = float(np.sqrt(np.average((x - mean) ** 2, weights=counts)))
    if not np.isfinite(deviation):
        raise ValueError(
            f"{column.table._source}: column {column.name!r} is too large to scale: make it bucketed"
        )
    return mean, deviation or 1.0


@dataclass(kw_only=True)
class Scaled(Feature):
    """A number as (x - mean) / deviation, within +-limit."""

    missing: list[str]
    mean: float
    deviation: float
    limit: float

    def number_sources(self) -> list[str]:
        return [self.name]

    def scaled(self, x: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.where(
                np.isnan(x), otherwise, ((x - self.mean) / self.deviation).clip(-self.limit, self.limit)
            )

    def summary(self) -> str:
        return f"mean {self.mean:.4g}, deviation {self.deviation:.4g}"


@dataclass(kw_only=True)
class Numeric(Scaled):
    """Id 0, times the scaled number. Missing is id 1 if `gaps`, or else the mean."""

    kind = "numeric"
    gaps: bool

    @classmethod
    def fit(cls, column: Column) -> "Numeric":
        x = strict_numbers(column.name, column.texts, column.missing)
        (mean, deviation), gaps = moments(column, x), cls is Numeric and bool(np.isnan(x).any())
        return cls(
            name=column.name, missing=column.missing, mean=mean, deviation=deviation, limit=LIMIT, gaps=gaps
        )

    def encode(self, rows: Rows) -> Block:
        x, places = row_numbers(rows, self.name, self.missing)
        return Block((np.isnan(x) & self.gaps)[places, None], self.scaled(x, self.gaps)[places, None])

    def fields(self) -> list[Field]:
        return [Field(self.name, 1 + self.gaps)]

    def weighted(self) -> bool:
        return True

    def summary(self) -> str:
        return super().summary() + ", some missing" * self.gaps


@dataclass(kw_only=True)
class Dense(Numeric):
    """The same value, in `dense`."""

    kind = "dense"

    def encode(self, rows: Rows) -> Block:
        return Block(dense=super().encode(rows).values)

    def fields(self) -> list[Field]:
        return []

    def num_dense(self) -> int:
        return 1

    def weighted(self) -> bool:
        return False
