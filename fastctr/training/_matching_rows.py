"""The [matching] table, and a file's rows as users and items in time order."""

import re
import tempfile
from dataclasses import dataclass
from typing import Any, Literal

import duckdb
import numpy as np

from ..data import Table
from ..data._sql import connect, number, text
from ._config import Config, require, section

_EXACT = "TRY_CAST(cell AS DECIMAL(38, 12))"  # a double would tie nanoseconds
# The year must have four digits: the cast would take the 1 of 1/2/20 for one.
_DATE = r"epoch_us(TRY_CAST(regexp_extract(cell, '^\d{4}\D.*') AS TIMESTAMPTZ))"


@dataclass(frozen=True)
class Matching:
    """[matching]."""

    k: int | list[int] = 10
    sample: int | Literal["all"] = 99
    negatives: int | None = None
    sample_l2: float = 0.0
    time_format: str | None = None
    rating: str | None = None
    min_rating: float | None = None
    neighbours: int = 20
    neighbour_method: Literal["direct", "knn", "community"] = "direct"
    pretrain_learning_rate: float = 5e-3

    def __post_init__(self) -> None:
        for wanted, holds, keys in (
            ("at least 1, or a list of such", lambda _: min(self.cutoffs, default=0) >= 1, "k"),
            ("at least 1", lambda x: x >= 1, "negatives neighbours"),
            ("at least 0", lambda x: x >= 0, "sample_l2"),
            ("above 0", lambda x: x > 0, "pretrain_learning_rate"),
            ('"all", or k or more', lambda x: x == "all" or x >= max(self.cutoffs), "sample"),
        ):
            require(self, "matching", wanted, holds, keys)
        if (self.rating is None) != (self.min_rating is None):
            raise ValueError("[matching] rating and min_rating go together: give both, or neither")

    @property
    def cutoffs(self) -> list[int]:
        return [self.k] if isinstance(self.k, int) else list(self.k)

    @classmethod
    def of(cls, config: Config) -> "Matching":
        return section(cls, config.matching, "matching")


class Rows:
    """A table, with the columns that the config names. A position is one in the training file's `layout`."""

    def __init__(self, table: Table, config: Config, layout: dict[str, Any]) -> None:
        self._table, self._data, self._matching = table, config.data, Matching.of(config)
        self._positions = {
            str(n): c for n, c in enumerate(layout["columns"]) if str(n) not in layout["columns"]
        }

    def column(self, role: str) -> np.ndarray:
        """The text of the "user", "item", "time" or "rating" column, with "" for an empty cell."""
        name = getattr(self._matching if role == "rating" else self._data, role)
        return self._table.column(self._positions.get(name, name))

    def chosen(self, *, needs_time: bool) -> tuple[np.ndarray, np.ndarray]:
        """The users and items of the rows that count as choices, by time and then in the file's order."""
        users, items = self._filled("user"), self._filled("item")
        order = np.arange(len(users))
        if self._data.time is not None and (needs_time or self._has(self._data.time)):
            order = self._times().argsort(kind="stable")
        if self._matching.min_rating is not None:
            ratings = self._parsed("rating", self._filled("rating"), number("cell"), "is not a number")
            order = order[ratings[order] >= self._matching.min_rating]
        return users[order], items[order]

    def _has(self, name: str) -> bool:
        try:
            self._table._name(self._positions.get(name, name))
        except ValueError:
            return False
        return True

    def _times(self) -> np.ndarray:
        cells, pattern = self._filled("time"), self._matching.time_format
        if pattern is not None:
            try:
                parsed = f"epoch_us(try_strptime(cell, {text(pattern)}))"
                return self._parsed("time", cells, parsed, f"does not fit {pattern!r}")
            except duckdb.Error as error:
                raise ValueError(f"[matching] time_format: {error}") from None
        if not np.ma.is_masked(_selected(cells[:1], _EXACT)):
            ranks = f"CASE WHEN {_EXACT} IS NOT NULL THEN rank() OVER (ORDER BY {_EXACT}) END"
            return self._parsed("time", cells, ranks, "is not a number, as the first is")
        advice = 'for other forms, set [matching] time_format, as in "%d/%m/%Y"'
        return self._parsed("time", cells, _DATE, f"is not a date such as 2024-12-31 23:59:59: {advice}")

    def _filled(self, role: str) -> np.ndarray:
        cells = self.column(role)
        if (empty := cells == "").any():
            raise self._table._error(int(empty.argmax()), f"the {role} is empty")
        return cells

    def _parsed(self, role: str, cells: np.ndarray, expression: str, problem: str) -> np.ndarray:
        values = _selected(cells, expression)
        if (bad := np.ma.getmaskarray(values)).any():
            raise self._table._error(row := int(bad.argmax()), f"the {role} {cells[row]!r} {problem}")
        return np.asarray(values)


def as_cell(name: str) -> str:
    """The text that `read` gives for a cell that holds `name`. Asking it would take longer than a request."""
    name = re.sub(r"^(-?(?:0|[1-9][0-9]*))\.0+$", r"\1", name.strip())
    return name.lower() if name in ("True", "TRUE", "False", "FALSE") else name


def _selected(cells: np.ndarray, expression: str) -> np.ndarray:
    """An SQL expression of each `cell`, masked where it is NULL."""
    with tempfile.TemporaryDirectory(prefix="fastctr-") as scratch, connect(scratch) as connection:
        connection.register("given", {"place": np.arange(len(cells)), "text": cells})
        source = "(SELECT place, text::VARCHAR AS cell FROM given)"
        return connection.execute(f"SELECT {expression} AS y FROM {source} ORDER BY place").fetchnumpy()["y"]
