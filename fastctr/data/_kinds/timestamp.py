from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...models._field import Field
from .._arrow import TEXT, Texts, matching, rewritten, text
from .._cells import absent, plain_numbers
from .._table import CellError, Counts, Rows, Table
from .._times import instants
from .base import Block, Column
from .integer import FEW
from .quantiles import Quantiles, quantile_edges
from .tokens import Tokens

_EPOCHS = (6e8, 4e9)  # seconds: from 1989 to 2096
_HOURS, _WEEKDAYS = 25, 8  # each with an id for missing


@dataclass(kw_only=True)
class Timestamp(Tokens):
    """Four slots: the cell's id, its bucket, and for later days too, its hour and its weekday in UTC.

    Attributes:
        per_second: of a number that counts from 1970, or None if training met none
    """

    kind = "timestamp"
    missing: list[str]
    edges: list[float]
    day_first: bool | None
    per_second: int | None

    @classmethod
    def recognises(cls, column: Column) -> bool:
        if (
            matching(column.sample, r"(?:\w+, )?\w+[-/. ]+\w+[-/., ]+\d\d.*|\d{4}[-/.].*|\d{8}T.*").mean()
            < 0.9
        ):
            return len(column.sample) > FEW and _per_second(column) is not None
        return (instants(column.sample, True)[0] | instants(column.sample, False)[0]).mean() >= 0.9

    @classmethod
    def fit(cls, column: Column) -> "Timestamp":
        day_first, per_second = _day_first(column), _per_second(column)
        feature = cls(
            name=column.name, missing=column.missing, edges=[], day_first=day_first, per_second=per_second
        )
        tokens, seconds = feature._read(column.texts)
        feature.edges = quantile_edges(seconds, column.counts)
        feature.learn(Counts.of(tokens, column.counts), column.options.min_count)
        return feature

    @cached_property
    def quantiles(self) -> Quantiles:
        return Quantiles(self.edges, self.size)

    @property
    def other_ids(self) -> int:
        return len(self.edges) + 2 + _HOURS + _WEEKDAYS

    def count(self, table: Table) -> Counts:
        texts, rows = table._counts(self.name)
        return Counts.of(self._read(texts)[0], rows)

    def encode(self, rows: Rows) -> Block:
        texts, places = rows.cells(self.name)
        tokens, seconds = self._read(texts)
        hours, weekdays = (
            1 + seconds // 3600 % 24,
            1 + (seconds // 86_400 + 3) % 7,
        )  # 1970 began on a Thursday
        first_hour = self.size + len(self.edges) + 2
        slots = [  # fmax makes NaN 0
            self.ids(tokens),
            self.quantiles.ids(seconds),
            first_hour + np.fmax(hours, 0),
            first_hour + _HOURS + np.fmax(weekdays, 0),
        ]
        return Block(np.stack(slots, 1).astype(np.int32)[places])

    def fields(self) -> list[Field]:
        return [Field(self.name, self.field_size, 4)]

    def summary(self) -> str:
        return f"hour, weekday, {super().summary()}, {len(self.edges) + 1} buckets"

    def _read(self, texts: Texts) -> tuple[Texts, np.ndarray]:
        """The tokens, which for dates are their seconds however they are written, and the seconds or NaN."""
        gone, seconds = absent(texts, self.missing), plain_numbers(texts) / (self.per_second or np.nan)
        tokens = pc.if_else(gone, text(""), texts)
        if (rest := np.isnan(seconds) & ~gone).any():
            dated, found, _ = instants(texts.filter(rest), self.day_first)
            seconds[rest] = np.where(dated, found, np.nan)
            tokens = rewritten(
                tokens, rest, lambda words: pc.if_else(dated, pa.array(found).cast(TEXT), words)
            )
        if not self.per_second and (bad := np.isnan(seconds) & ~gone).any():  # large numbers may be ids
            cell = texts[int(bad.argmax())].as_py()
            advice = "mend it, list it under missing, or train with the column as categorical"
            problem = f"{cell!r} in column {self.name!r} is not a date such as 2024-12-31 23:59:59: {advice}"
            raise CellError(self.name, cell, problem)
        return tokens, np.where(gone | (np.abs(seconds) > 1e15), np.nan, seconds)


def _per_second(column: Column) -> int | None:
    """The unit in which the numbers are dates. Some may be 0 or -1, for "never"."""
    x = column.sample_numbers[column.sample_numbers > 0]
    units = (1, 10**3, 10**6, 10**9) if len(x) else ()
    return next((unit for unit in units if _EPOCHS[0] * unit < x.min() <= x.max() < _EPOCHS[1] * unit), None)


def _day_first(column: Column) -> bool | None:
    if column.options.day_first is not None:
        return column.options.day_first
    days, months = (instants(column.sample, first)[0].sum() for first in (True, False))
    if days == instants(column.sample)[0].sum() == months:  # none ends in its year
        return None
    if days == months and not matching(column.sample, r"\d\d?\.\d\d?\..*").any():
        raise ValueError(
            f"{column.table._source}: column {column.name!r} holds {column.sample[0].as_py()!r}, which may "
            "start with the day or the month: set day_first under [features] to true or false"
        )
    return bool(days >= months)
