"""What every kind of column has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ...models._field import Field
from .._arrow import Texts
from .._cells import absent, numbers, numbers_and_gaps
from .._features import Features
from .._table import CellError, Counts, Rows, Table


@dataclass(frozen=True)
class Block:
    """A feature's share of some rows' inputs. Each array is [rows, slots], and no `values` means ones."""

    ids: np.ndarray | None = None
    values: np.ndarray | None = None
    dense: np.ndarray | None = None
    unknown: Mapping[str, int] = field(default_factory=dict)
    dropped: Mapping[str, int] = field(default_factory=dict)


@dataclass
class Column:
    """A column of the training rows, as its distinct `texts` and their `counts`.

    Of long texts, such as documents or lists, these may cover only the first rows.
    """

    table: Table
    name: str
    options: Features
    buckets: int | None
    separator: str
    mlp: bool
    twice: bool = False  # whether it is fitted as two kinds

    def __post_init__(self) -> None:
        self.texts, self.counts = self.table._counts(self.name, whole=False)
        self.missing = [str(mark) for mark in self.options.missing]

    @cached_property
    def absent(self) -> np.ndarray:
        return absent(self.texts, self.missing)

    @cached_property
    def sample(self) -> Texts:
        """Enough of the texts that are not missing to tell their kind."""
        present = np.flatnonzero(~self.absent)
        return self.texts.take(present[:: len(present) // 2000 + 1])

    @cached_property
    def sample_numbers(self) -> np.ndarray:
        """The sample's, or none if over a tenth are words. A stray word does not make numbers categories."""
        found = numbers(self.sample)
        found = found[~np.isnan(found)]
        return found if len(found) >= 0.9 * len(self.sample) else found[:0]

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each text's, or NaN."""
        return np.where(self.absent, np.nan, numbers(self.texts))


@dataclass(kw_only=True)
class Feature:
    """A fitted column. Its dataclass fields are the saved format."""

    kind: ClassVar[str]
    name: str

    @classmethod
    def recognises(cls, column: Column) -> bool:
        raise NotImplementedError

    @classmethod
    def fit(cls, column: Column) -> "Feature":
        raise NotImplementedError

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Feature":
        return cls(**saved)

    def encode(self, rows: Rows) -> Block:
        raise NotImplementedError

    def summary(self) -> str:
        raise NotImplementedError

    def fields(self) -> list[Field]:
        raise NotImplementedError

    def sources(self) -> list[str]:
        """The columns that it reads."""
        return [self.name]

    def number_sources(self) -> list[str]:
        """Those that it reads by `Rows.numbers`. It is a hint, by which a request parses them at once."""
        return []

    def list_sources(self) -> dict[str, dict[str, Any]]:
        """Those that hold lists, each with its `separator`, and its `length` if there must be one."""
        return {}

    def warm_up(self) -> None:
        """Builds what the first call of `encode` would."""

    def num_dense(self) -> int:
        return 0

    def weighted(self) -> bool:
        """Whether it needs `values`."""
        return False

    def vocabulary_slots(self) -> list[int]:
        """Those in which 0 is the unknown id."""
        return []

    def among(self, features: Mapping[str, "Feature"]) -> "Feature":
        """With those of its encoder's features, given by name, that it depends on."""
        return self

    def lent_tokens(self, table: Table) -> dict[str, Counts]:
        """Those of these rows that count towards another feature's vocabulary, by its name."""
        return {}

    def grown(self, table: Table, min_count: int) -> "Feature":
        """With ids for the new values of those rows, at the end of its fields. All else stays."""
        return self

    def sized_for(self, tables: Sequence[Table]) -> "Feature":
        """With as many slots as those rows fill."""
        return self


def strict_numbers(name: str, texts: Texts, missing: Sequence[str]) -> np.ndarray:
    """With NaN for missing. Any other text that is no number is an error."""
    found, gone = numbers_and_gaps(texts, missing)
    if (bad := np.isnan(found) & ~gone).any():
        cell = texts[int(bad.argmax())].as_py()
        advice = "mend it, list it under missing, or train with the column as categorical"
        raise CellError(name, cell, f"{cell!r} in column {name!r} is not a finite number: {advice}")
    return found


def row_numbers(rows: Rows, name: str, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The `strict_numbers` of a column's texts, and each row's place among them."""
    x, gone, places = rows.numbers(name, missing)
    if np.count_nonzero(np.isnan(x)) > np.count_nonzero(gone):
        strict_numbers(name, rows.cells(name).texts, missing)  # which names the cell
    return x, places
