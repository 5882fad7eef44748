"""Which of a request's columns is which."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._arrow import Texts
from .._kinds import Feature
from .._readers.frames import column_text
from .._readers.part import Options
from .._table import Table


class Header:
    """Made from a table of no rows that has the request's columns.

    Attributes:
        features: for each position, the number of the feature that takes it `Together`, or -1
        number_positions: those of the sources of numbers
        order: all positions, with those first
    """

    def __init__(
        self, table: Table, options: Options, features: Iterable[Feature], together: Mapping[int, Feature]
    ) -> None:
        self.table, self.spelling, self._options = table, table._spelling, options
        self.format_1 = options.spelling == 1
        self.features = np.full(len(table.columns), -1)
        self.features[[table._position(feature.name) for feature in together.values()]] = list(together)
        self.number_positions = {table._position(name) for each in features for name in each.number_sources()}
        self.order = sorted(range(len(table.columns)), key=lambda n: n not in self.number_positions)

    def written(self, cells: Any) -> Texts:
        """A column's text, as `read` gives it."""
        return column_text(cells, self._options.spelling)
