"""A table's rows as users and items in time order."""

from typing import Any

import numpy as np

from ....data import Table
from ....data._arrow import as_numpy
from ....data._cells import FALSE, TRUE, among
from ....data._format_1 import spelling_of
from ....data._roles import filled, ratings, time_ranks
from ..._engine.config import Config
from .settings import Matching

Choices = tuple[np.ndarray, np.ndarray]  # users and items as text, in time order


class ChoiceTable:
    """A table, with the columns that the config names. A position is one in the training file's `layout`."""

    def __init__(self, table: Table, config: Config, layout: dict[str, Any]) -> None:
        self._table, self._matching = table._spelled_by(spelling_of(layout)), Matching.of(config)
        positions = {str(n): c for n, c in enumerate(layout["columns"]) if str(n) not in layout["columns"]}
        data = config.data
        roles = {"user": data.user, "item": data.item, "time": data.time, "rating": self._matching.rating}
        self._names = {role: positions.get(name, name) for role, name in roles.items() if name is not None}

    def as_written(self, role: str) -> dict[str, str]:
        """For each "user" or "item" in its one spelling, in order, how its first row wrote it."""
        texts = self._table._cells(self._table._name(self._names[role]), written=True).texts
        found: dict[str, str] = {}
        for name, written in zip(self._table._spelling(texts).to_pylist(), texts.to_pylist(), strict=True):
            found.setdefault(name, written)
        return found

    def pairs(self) -> Choices:
        """Of every row, with "" for an empty cell."""
        return self._table.column(self._names["user"]), self._table.column(self._names["item"])

    def chosen(self, *, needs_time: bool) -> Choices:
        """The users and items of the rows that count as choices, by time and then in the file's order."""
        table, names = self._table._without_empty_rows(), self._names
        columns = (filled(table, names[role], role) for role in ("user", "item"))
        users, items = (as_numpy(texts)[places] for texts, places in columns)
        order = np.arange(len(users))
        if "time" in names and len(order) and (needs_time or table._has(names["time"])):
            advice = 'for other forms, set [matching] time_format, as in "%d/%m/%Y"'
            ranks = time_ranks(table, names["time"], advice=advice, pattern=self._matching.time_format)
            order = ranks.argsort(kind="stable")
        if self._matching.min_rating is not None:
            order = order[ratings(table, names["rating"])[order] >= self._matching.min_rating]
        return users[order], items[order]

    def ignored_labels(self) -> list[str]:
        """The columns with no role that hold 0 and 1, and so may say which rows are choices."""
        table, found = self._table, []
        for name in set(table.columns) - set(map(table._name, self._names.values())):
            texts = table._counts(name, whole=False).texts
            ones, zeros = among(texts, ("1", *TRUE)), among(texts, ("0", "-1", *FALSE))
            found += [name] * bool(ones.any() and zeros.any() and (ones | zeros | among(texts, [""])).all())
        return sorted(found)
