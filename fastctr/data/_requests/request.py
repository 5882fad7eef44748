"""Which sources are requests, and their rows."""

from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from .._kinds import Feature
from .._read import names_of
from .._readers.frames import columns_of
from .._readers.lists import with_single_lists
from .._readers.part import Options, Part
from .._readers.typed import is_column
from .._store import Store
from .._table import Table
from .header import Header
from .rows import RequestRows
from .stacks import PLAIN_ARROW_TYPES, stacked
from .together import Together

_MAX_ROWS, _MAX_CELLS = 4096, 1 << 19  # past these, the general route is as quick
_MAX_HEADERS = 256


class Requests:
    """What an encoder keeps for them. `checked` is `Encoder._checked`."""

    def __init__(
        self,
        features: Sequence[Feature],
        first_slots: np.ndarray,
        layout: Mapping[str, Any],
        checked: Callable[[Table, bool], Table],
    ) -> None:
        self._features, self._first_slots, self._checked = features, first_slots, checked
        self._options = Options(like=layout)
        self._headers: dict[tuple[str, ...], Header] = {}

    @cached_property
    def together(self) -> Together:
        return Together(self._features, self._first_slots)

    def rows(self, source: Any) -> RequestRows | None:
        """None if the source is no request. A fault may raise an error that does not name it."""
        if isinstance(source, Mapping):
            source, doubts = with_single_lists(source, self._options.like)
            if doubts:
                return None
        elif not isinstance(source, Sized) or len(source) > _MAX_ROWS:  # a stream can be read only once
            return None
        name, keys, given = _columns(source, self._options.spelling == 1)
        listed = list(map(is_column, given))
        lengths = set(map(len, compress(given, listed))) or {1}
        count = lengths.pop()
        if lengths or not 0 < count <= _MAX_ROWS or count * len(given) > _MAX_CELLS:
            return None
        header = self._header(tuple(map(str, keys)))
        columns = [cells if many else [cells] for cells, many in zip(given, listed, strict=True)]
        return RequestRows(header.table, 0, np.arange(count), name, stacked(header, columns))

    def _header(self, keys: tuple[str, ...]) -> Header:
        """Names are matched as those of any source, once for each order in which they come."""
        if header := self._headers.get(keys):
            return header
        part = Part("the request", list(keys), len(keys), (), {"format": "dataframe"})
        table = self._checked(Table(Store(), *names_of(part, self._options), part.source), False)
        if len(self._headers) >= _MAX_HEADERS:
            self._headers.clear()
        header = self._headers[keys] = Header(table, self._options, self._features, self.together.features)
        return header


def _columns(source: Any, format_1: bool) -> tuple[str, Sequence[Any], Sequence[Any]]:
    """As `columns_of`, but without making a Series of each column of a DataFrame, which is slow."""
    if hasattr(source, "_iter_column_arrays"):  # of pandas
        columns = []
        for n, cells in enumerate(source._iter_column_arrays()):
            if isinstance(cells, np.ndarray):
                plain = cells.dtype.kind in "biuf" or (cells.dtype.kind == "O" and not format_1)
            else:
                cells = cells.__arrow_array__() if hasattr(cells, "__arrow_array__") else None
                plain = cells is not None and cells.type.id in PLAIN_ARROW_TYPES
            columns.append(cells if plain else source.iloc[:, n])
        return "the DataFrame", source.columns.tolist(), columns
    if hasattr(source, "get_columns"):  # of polars
        types = {type(kind).__name__ for kind in source.dtypes}
        if len(source) == 1 and types <= {"String", "Int64", "Float64", "Null"} and not format_1:
            return "the DataFrame", source.columns, source.row(0)
        if types.isdisjoint(("Object", "Int128", "UInt128")):
            return "the DataFrame", source.columns, source.to_arrow().columns
    if isinstance(source, pa.Table):
        return "the table", source.column_names, source.columns
    name, pairs = columns_of(source)
    return name, [key for key, _ in pairs], [cells for _, cells in pairs]
