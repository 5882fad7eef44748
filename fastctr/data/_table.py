"""Rows of cleaned text, kept in a temporary Parquet file."""

import copy
import difflib
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ._sql import Connection, connect, one_file, row

_ROW_GROUP = 1 << 16


class Staged:
    """The temporary file, with columns c0, c1 and so on. It is deleted with its last table."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="fastctr-")
        self.path = Path(self.folder, "rows.parquet")
        self.kept = np.ones(0, bool)  # for each of its rows, whether it is data
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._database = connect(self.folder)

    def connect(self) -> Connection:
        """Its temporary tables and views go when it is closed."""
        return self._database.cursor().execute("SET enable_progress_bar = false")

    def write(self, connection: Connection, query: str, *parameters: object) -> None:
        options = f"FORMAT parquet, ROW_GROUP_SIZE {_ROW_GROUP}"
        copy_to = f"COPY ({query}) TO ${len(parameters) + 1} ({options})"
        self.kept = np.ones(row(connection, copy_to, *parameters, str(self.path)), bool)


@dataclass(frozen=True)
class Origin:
    """For messages: the source's name, and where in it the row of a given index lies."""

    name: str
    place: Callable[[int], str] = lambda index: f"row {index + 1}"


class Table:
    """The rows that `read` found, or a split of them.

    Attributes:
        columns: their names
        layout: how they were read, as plain values that JSON can hold. `read(like=...)` takes it.
    """

    def __init__(self, staged: Staged, columns: list[str], layout: dict[str, Any], origin: Origin) -> None:
        self.columns, self.layout = columns, {**layout, "columns": list(columns)}
        self._staged, self._origin, self._kept = staged, origin, staged.kept

    def __len__(self) -> int:
        return int(np.count_nonzero(self._kept))

    def __repr__(self) -> str:
        return f"Table({self._origin.name}: {len(self):,} rows, {len(self.columns)} columns)"

    def split(
        self, valid: float = 0.1, test: float = 0.1, *, seed: int = 0, ordered: bool = False
    ) -> tuple["Table", "Table", "Table"]:
        """The training, validation and test rows, each in their first order.

        `valid` and `test` are shares of the rows. They are drawn at random, or if `ordered`, come last.
        """
        if not (valid >= 0 and test >= 0 and valid + test < 1):
            raise ValueError(f"valid and test must be at least 0 and sum to below 1, got {valid} and {test}")
        held = [max(1, round(share * len(self))) if share else 0 for share in (valid, test)]
        if sum(held) >= len(self):
            raise ValueError(f"{self._origin.name} has {len(self)} rows, too few to split")
        owners = np.repeat(np.arange(3, dtype=np.int8), [len(self) - sum(held), *held])
        if not ordered:
            np.random.RandomState(seed % 2**32).shuffle(owners)  # NumPy never changes this stream
        parts = copy.copy(self), copy.copy(self), copy.copy(self)
        for owner, part in enumerate(parts):
            part._kept = self._kept.copy()
            part._kept[self._kept] = owners == owner
        return parts

    def column(self, name: str | int) -> np.ndarray:
        """A column's cleaned text, in row order, with "" for an empty cell."""
        with self._connect() as connection:
            query = f"SELECT coalesce({self._cell(name)}::VARCHAR, '') AS cell FROM rows"
            return np.asarray(connection.execute(query).fetchnumpy()["cell"], dtype=object)

    @property
    def _sparse(self) -> bool:
        """Its second column is a list of (field, index, value)."""
        return self.layout["format"] in ("libfm", "libffm")

    def _name(self, key: str | int) -> str:
        """The column of this name, or of this name in a typed header (`age:float`), or at this position."""
        if key in self.columns:
            return str(key)
        key = str(key)
        typed = [name for name in self.columns if name.rpartition(":")[0] == key]
        if len(typed) == 1:
            return typed[0]
        if key not in self.columns and key.isdecimal() and int(key) < len(self.columns):
            return self.columns[int(key)]
        return self._exactly(key)

    def _exactly(self, name: str) -> str:
        if name in self.columns:
            return name
        lower = {column.lower(): column for column in self.columns}
        close = difflib.get_close_matches(name.lower(), lower, n=1, cutoff=0.8)
        hint = f" Did you mean {lower[close[0]]!r}?" if close else ""
        if self.layout.get("header") is False:
            hint += " It was read as having no header: if it has one, set header to true."
        listed = ", ".join(self.columns[:50]) + (", ..." if len(self.columns) > 50 else "")
        raise ValueError(f"{self._origin.name} has no column {name!r}.{hint} Its columns are: {listed}")

    def _cell(self, key: str | int) -> str:
        """The column's name in SQL."""
        return f"c{self.columns.index(self._name(key))}"

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        """With the view `rows`: this table's cells, and `i`, each row's index in the source."""
        with self._staged.connect() as connection:
            connection.execute("SET VARIABLE path = $1", [one_file(self._staged.path)])
            connection.execute(
                f"CREATE TEMP VIEW rows AS {self._select(connection, 'kept', 0, len(self._kept))}"
            )
            yield connection

    def _chunks(self, connection: Connection) -> Iterator[tuple[int, np.ndarray]]:
        """Fills the table `chunk` with some of `rows` at a time. Gives where they start, and their mask."""
        start, count = 0, 0
        for first in range(0, len(self._kept), _ROW_GROUP):
            stop = min(first + _ROW_GROUP, len(self._kept))
            count += int(np.count_nonzero(self._kept[first:stop]))
            if count > 2 * _ROW_GROUP or (count and stop == len(self._kept)):
                connection.execute("DROP TABLE IF EXISTS chunk")
                connection.execute(
                    f"CREATE TEMP TABLE chunk AS {self._select(connection, 'part', start, stop)}"
                )
                yield start, self._kept[start:stop]
                start, count = stop, 0

    def _select(self, connection: Connection, mask: str, start: int, stop: int) -> str:
        """A query for this table's rows in a range of the source. It reads the variable named `mask`."""
        query = f"""SELECT file_row_number AS i, *
            FROM read_parquet(getvariable('path'), file_row_number = true, hive_partitioning = false)
            WHERE file_row_number >= {start} AND file_row_number < {stop}"""
        if (kept := self._kept[start:stop]).all():
            return query
        connection.execute(f"SET VARIABLE {mask} = $1::BLOB::BIT", [np.packbits(kept).tobytes()])
        bit = f"greatest(0, least(file_row_number - {start}, {len(kept) - 1}))"  # filters run in any order
        return f"{query} AND get_bit(getvariable('{mask}'), {bit}::INTEGER) = 1"

    def _error(self, index: int, problem: str) -> ValueError:
        return ValueError(f"{self._origin.name}, {self._origin.place(index)}: {problem}")
