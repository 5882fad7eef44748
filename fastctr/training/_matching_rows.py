"""The [matching] table, and a file's rows as users and items in time order."""

import copy
import re
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

import numpy as np

from ..data import Table
from ..data._arrow import as_numpy, matching
from ..data._cells import FALSE, NUMBER, TRUE, among, plain_numbers
from ..data._format_1 import spelling_of
from ..data._table import Cells
from ..data._times import instants
from ._config import Config, require, section

Choices = tuple[np.ndarray, np.ndarray]  # users and items as text, in time order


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
        self._table, self._matching = table._spelled_by(spelling_of(layout)), Matching.of(config)
        positions = {str(n): c for n, c in enumerate(layout["columns"]) if str(n) not in layout["columns"]}
        data = config.data
        roles = {"user": data.user, "item": data.item, "time": data.time, "rating": self._matching.rating}
        self._names = {role: positions.get(name, name) for role, name in roles.items() if name is not None}

    def column(self, role: str) -> np.ndarray:
        """The text of the "user" or "item" column in its one spelling, with "" for an empty cell."""
        return self._table.column(self._names[role])

    def as_written(self, role: str) -> dict[str, str]:
        """For each of those texts, in order, how its first row wrote it."""
        texts = self._cells(role, written=True).texts
        found: dict[str, str] = {}
        for spelled, written in zip(self._table._spelling(texts).to_pylist(), texts.to_pylist(), strict=True):
            found.setdefault(spelled, written)
        return found

    def pairs(self) -> Choices:
        return self.column("user"), self.column("item")

    def chosen(self, *, needs_time: bool) -> Choices:
        """The users and items of the rows that count as choices, by time and then in the file's order."""
        rows = copy.copy(self)
        rows._table = self._table._without_empty_rows()
        users, items = (as_numpy(texts)[places] for texts, places in map(rows._filled, ("user", "item")))
        order = np.arange(len(users))
        if "time" in self._names and len(order) and (needs_time or self._has("time")):
            order = rows._times().argsort(kind="stable")
        if self._matching.min_rating is not None:
            texts, places = cells = rows._filled("rating")
            ratings = np.select([among(texts, TRUE), among(texts, FALSE)], [1, 0], plain_numbers(texts))
            rows._require("rating", cells, ~np.isnan(ratings), "is not a number")
            order = order[ratings[places[order]] >= self._matching.min_rating]
        return users[order], items[order]

    def ignored_labels(self) -> list[str]:
        """The columns with no role that hold 0 and 1, and so may say which rows are choices."""
        table, found = self._table, []
        for name in set(table.columns) - set(map(table._name, self._names.values())):
            texts = table._counts(name, whole=False).texts
            ones, zeros = among(texts, ("1", *TRUE)), among(texts, ("0", "-1", *FALSE))
            found += [name] * bool(ones.any() and zeros.any() and (ones | zeros | among(texts, [""])).all())
        return sorted(found)

    def _has(self, role: str) -> bool:
        try:
            self._table._name(self._names[role])
        except ValueError:
            return False
        return True

    def _cells(self, role: str, written: bool = False) -> Cells:
        name, parts = self._table._name(self._names[role]), self._table._rows()
        return Cells.joined(rows.as_written(name) if written else rows.cells(name) for rows in parts)

    def _filled(self, role: str, written: bool = False) -> Cells:
        cells = self._cells(role, written)
        if (empty := among(cells.texts, [""])).any():
            raise self._table._error(int(empty[cells.places].argmax()), f"the {role} is empty")
        return cells

    def _require(self, role: str, cells: Cells, valid: np.ndarray, problem: str) -> None:
        if not valid.all():
            row = int(valid[cells.places].argmin())
            raise self._table._error(row, f"the {role} {cells.texts[cells.places[row]].as_py()!r} {problem}")

    def _times(self) -> np.ndarray:
        """Each row's rank among the times. They are compared exactly: a double would tie nanoseconds."""
        pattern = self._matching.time_format
        texts, places = cells = self._filled("time", written=pattern is not None)
        if pattern is not None:
            times = [_parsed_time(cell, pattern) for cell in texts.to_pylist()]
            self._require(
                "time", cells, np.array([time is not None for time in times]), f"does not fit {pattern!r}"
            )
            keys = np.array(times, object)
        elif (numeric := matching(texts, NUMBER))[places[0]]:
            self._require("time", cells, numeric, "is not a number, as the first is")
            whole = matching(texts, r"-?\d{1,18}").all()
            keys = as_numpy(texts.cast("int64")) if whole else np.array(list(map(Decimal, texts.to_pylist())))
        else:
            dated, seconds, nanoseconds = instants(texts)
            advice = 'for other forms, set [matching] time_format, as in "%d/%m/%Y"'
            self._require("time", cells, dated, f"is not a date such as 2024-12-31 23:59:59: {advice}")
            keys = np.unique(seconds, return_inverse=True)[1] * 10**9 + nanoseconds
        return np.unique(keys, return_inverse=True)[1][places]


def _parsed_time(cell: str, pattern: str) -> datetime | None:
    try:
        return datetime.strptime(cell, pattern)
    except (ValueError, re.error) as error:
        if isinstance(error, re.error) or "in format" in str(error):
            raise ValueError(f"[matching] time_format: {error}") from None
        return None
