"""Rows of text under named columns, and their splits."""

import copy
import difflib
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._arrow import TEXT, Texts, as_numpy
from ._cells import Spelling, canonical, numbers_and_gaps
from ._store import Store

_SAMPLE_BYTES = 64 << 20
_log = logging.getLogger("fastctr.data")


class Cells(NamedTuple):
    """Some rows of a column: its texts, each used and seldom repeated, and each row's place among them."""

    texts: Texts
    places: np.ndarray

    @classmethod
    def joined(cls, parts: Iterable["Cells"]) -> "Cells":
        """With each text once."""
        texts, places, first = [pa.array([], TEXT)], [np.zeros(0, np.intp)], 0
        for part in parts:
            texts.append(part.texts)
            places.append(part.places + first)
            first += len(part.texts)
        distinct = pa.concat_arrays(texts).dictionary_encode()
        return cls(distinct.dictionary, as_numpy(distinct.indices)[np.concatenate(places)])


class Numbers(NamedTuple):
    """Some rows of a column of numbers: its texts' `numbers_and_gaps`, and each row's place among them."""

    x: np.ndarray
    gone: np.ndarray
    places: np.ndarray


class Counts(NamedTuple):
    """Distinct texts, in the order of their first rows, and the number of rows of each."""

    texts: Texts
    rows: np.ndarray

    @classmethod
    def of(cls, texts: Texts, rows: np.ndarray) -> "Counts":
        distinct = texts.dictionary_encode()
        return cls(distinct.dictionary, np.bincount(as_numpy(distinct.indices), rows).astype(np.int64))

    @classmethod
    def of_cells(cls, cells: Cells) -> "Counts":
        return cls(cells.texts, np.bincount(cells.places, minlength=len(cells.texts)))

    @classmethod
    def merged(cls, parts: list["Counts"]) -> "Counts":
        return cls.of(
            pa.concat_arrays([part.texts for part in parts]), np.concatenate([part.rows for part in parts])
        )


class CellError(Exception):
    """Its arguments are a column, a text in it, and the problem. `Table._locating` finds the line."""


@dataclass(frozen=True)
class Rows:
    """The rows at `picked` of one of the store's batches."""

    table: "Table"
    batch: int
    picked: np.ndarray

    def __len__(self) -> int:
        return len(self.picked)

    def stored(self, name: str) -> pa.Array:
        column = self.table._store.column(self.batch, self.table._position(name))
        return column if len(column) == len(self) else column.take(self.picked)

    def as_written(self, name: str) -> Cells:
        column = self.stored(name)
        places = as_numpy(column.indices).astype(np.intp)
        if len(self) == self.table._store.starts[self.batch + 1] - self.table._store.starts[self.batch]:
            return Cells(column.dictionary, places)
        used = np.zeros(len(column.dictionary), bool)
        used[places] = True
        return Cells(column.dictionary.filter(used), (used.cumsum() - 1).take(places))

    def cells(self, name: str) -> Cells:
        texts, places = self.as_written(name)
        return Cells(self.table._spelling(texts), places)

    def numbers(self, name: str, missing: Sequence[str]) -> Numbers:
        texts, places = self.cells(name)
        return Numbers(*numbers_and_gaps(texts, missing), places)


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Table:
    """The rows that `read` found, or a split of them.

    Attributes:
        columns: their names
        layout: how they were read, as plain values that JSON can hold. `read(like=...)` takes it.
    """

    def __init__(self, store: Store, columns: list[str], layout: dict[str, Any], source: str) -> None:
        self.columns, self.layout = columns, {**layout, "columns": list(columns)}
        self._store, self._source, self._kept = store, source, np.ones(store.starts[-1], bool)
        self._positions = {name: n for n, name in enumerate(columns)}
        self._alike: dict[str, list[int]] = {}
        for n, name in enumerate(columns):
            self._alike.setdefault(folded(name), []).append(n)
        self._spelling: Spelling = canonical

    def __len__(self) -> int:
        return int(np.count_nonzero(self._kept))

    def __repr__(self) -> str:
        return f"Table({self._source}: {len(self):,} rows, {len(self.columns)} columns)"

    def split(
        self, valid: float = 0.1, test: float = 0.1, *, seed: int = 0, ordered: bool = False
    ) -> tuple["Table", "Table", "Table"]:
        """The training, validation and test rows, each in their first order.

        `valid` and `test` are shares of the rows. They are drawn at random, or if `ordered`, come last.
        """
        owners = self._owners(valid, test)
        if not ordered:
            np.random.RandomState(seed % 2**32).shuffle(owners)  # NumPy never changes this stream
        return self._where(owners == 0), self._where(owners == 1), self._where(owners == 2)

    def column(self, name: str | int) -> np.ndarray:
        """A column's text in its one spelling, in row order, with "" for an empty cell."""
        name = self._name(name)
        if self._sparse and name != "label":
            return np.array(
                [str(row) for rows in self._rows() for row in rows.stored(name).to_pylist()], object
            )
        texts, places = self._cells(name)
        return as_numpy(texts)[places]

    @property
    def _sparse(self) -> bool:
        """Its second column is a list of (field, index, value)."""
        return self.layout["format"] in ("libfm", "libffm")

    def _split_by(self, ranks: np.ndarray, valid: float, test: float) -> tuple["Table", "Table", "Table"]:
        """The rows of the highest ranks are held out. Among equal ones, the last are."""
        owners = np.empty(len(self), np.int8)
        owners[ranks.argsort(kind="stable")] = self._owners(valid, test)
        return self._where(owners == 0), self._where(owners == 1), self._where(owners == 2)

    def _owners(self, valid: float, test: float) -> np.ndarray:
        """0 for each training row, then 1 for each validation row, and 2 for each test row."""
        if not (valid >= 0 and test >= 0 and valid + test < 1):
            raise ValueError(f"valid and test must be at least 0 and sum to below 1, got {valid} and {test}")
        held = [max(1, round(share * len(self))) if share else 0 for share in (valid, test)]
        if sum(held) >= len(self):
            raise ValueError(f"{self._source} has {len(self)} rows, too few to split")
        return np.repeat(np.arange(3, dtype=np.int8), [len(self) - sum(held), *held])

    def _where(self, chosen: np.ndarray) -> "Table":
        part = copy.copy(self)
        part._kept = self._kept.copy()
        part._kept[self._kept] = chosen
        return part

    def _spelled_by(self, spelling: Spelling) -> "Table":
        table = copy.copy(self)
        table._spelling = spelling
        return table

    def _without_empty_rows(self) -> "Table":
        """A row of empty cells, as a spreadsheet leaves them, can be scored but not learned from."""
        empty = np.concatenate(self._store.empty)[self._kept]
        if not empty.any():
            return self
        _log.warning(self._error(int(empty.argmax()), f"skipped {empty.sum():,} empty rows, from here on"))
        return self._where(~empty)

    def _rows(self, most: int = 2**31) -> Iterator[Rows]:
        for batch, (start, stop) in enumerate(pairwise(self._store.starts)):
            picked = np.flatnonzero(self._kept[start:stop])
            for first in range(0, len(picked), most):
                yield Rows(self, batch, picked[first : first + most])

    def _cells(self, name: str, written: bool = False) -> Cells:
        """A whole column, in its one spelling or else as it was `written`."""
        return Cells.joined(rows.as_written(name) if written else rows.cells(name) for rows in self._rows())

    def _counts(self, name: str, whole: bool = True) -> Counts:
        """Unless `whole`, a column of long texts is counted only as far as a modest memory goes."""
        parts, size, distinct = [], 0, 0
        for rows in self._rows():
            parts.append(Counts.of_cells(rows.as_written(name)))
            size, distinct = size + parts[-1].texts.nbytes, distinct + len(parts[-1].texts)
            if not whole and size > max(_SAMPLE_BYTES, 100 * distinct):
                break
        written = Counts.merged(parts)
        texts = self._spelling(written.texts)
        return written if texts is written.texts else Counts.of(texts, written.rows)

    def _name(self, key: str | int) -> str:
        """The column of this name, or of this name in a typed header (`age:float`), or at this position."""
        key = str(key)
        if key not in self._positions:
            typed = [name for name in self.columns if name.rpartition(":")[0] == key]
            if len(typed) == 1:
                return typed[0]
            if key.isdecimal() and int(key) < len(self.columns):
                return self.columns[int(key)]
        return self.columns[self._position(key)]

    def _has(self, key: str | int) -> bool:
        try:
            self._name(key)
        except ValueError:
            return False
        return True

    def _position(self, name: str) -> int:
        """Of the column of this name, in any letter case if only one has it."""
        if name in self._positions:
            return self._positions[name]
        alike = self._alike.get(folded(name), [])
        if len(alike) == 1:
            return alike[0]
        close = difflib.get_close_matches(folded(name), self._alike, n=1, cutoff=0.8)
        meant = " or ".join(repr(self.columns[n]) for n in self._alike[close[0]]) if close else ""
        hint = f" Did you mean {meant}?" if meant else ""
        if self.layout.get("header") is False:
            hint += " It was read as having no header: if it has one, set header to true."
        listed = ", ".join(self.columns[:50]) + (", ..." if len(self.columns) > 50 else "")
        raise ValueError(f"{self._source} has no column {name!r}.{hint} Its columns are: {listed}")

    def _error(self, row: int, problem: str) -> ValueError:
        return ValueError(f"{self._store.place(int(np.flatnonzero(self._kept)[row]))}: {problem}")

    @contextmanager
    def _locating(self) -> Iterator[None]:
        """Turns a CellError into a ValueError that names the first row with that cell."""
        try:
            yield
        except CellError as error:
            name, cell, problem = error.args
            parts = (rows.cells(name) for rows in self._rows())
            found = np.concatenate([as_numpy(pc.equal(texts, cell))[places] for texts, places in parts])
            raise self._error(int(found.argmax()), problem) from None
