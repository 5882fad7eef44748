"""Rows in memory: pandas, polars, Arrow, a dict of columns and a list of dicts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from .._arrow import Texts
from .._format_1 import frame_text, object_text, whole_float32_text
from .lists import with_single_lists
from .part import Options, Part
from .typed import ROWS, arrow_text, is_column, python_text

_CELLS = 1 << 22  # at a time
_log = logging.getLogger("fastctr.data")


def read_frame(source: Any, options: Options) -> Part:
    if isinstance(source, Mapping):
        source, doubts = with_single_lists(source, options.like)
        for doubt in doubts:
            _log.warning(doubt)
    name, columns = columns_of(source)
    lengths = {len(cells): key for key, cells in reversed(columns) if is_column(cells)} or {1: None}
    if len(lengths) > 1:
        examples = ", ".join(f"{length} in {key!r}" for length, key in sorted(lengths.items()))
        raise ValueError(f"the columns of {name} differ in length: {examples}")
    (rows,) = lengths

    def batches() -> Iterator[list[Texts]]:
        step = min(ROWS, _CELLS // len(columns))
        for start in range(0, rows, step):
            count = min(step, rows - start)
            yield [
                column_text(getattr(cells, "iloc", cells)[start : start + count], options.spelling)
                if is_column(cells)
                else pa.repeat(python_text([cells])[0], count)
                for _, cells in columns
            ]

    def typed(position: int) -> pa.ChunkedArray | None:
        cells = columns[position][1]
        try:
            return pa.table([cells if is_column(cells) else [cells] * rows], ["cells"]).column(0)
        except (pa.ArrowException, OverflowError, TypeError):  # such as numbers among texts
            return None

    names = [str(key) for key, _ in columns]
    return Part(name, names, len(columns), batches(), {"format": "dataframe"}, typed=typed)


def columns_of(source: Any) -> tuple[str, list[tuple[Any, Any]]]:
    if hasattr(source, "iloc") and source.ndim == 2:
        return "the DataFrame", list(source.items())
    if isinstance(source, Mapping):
        kinds = set(map(type, source.values()))
        if any(issubclass(kind, Mapping) for kind in kinds):
            raise ValueError('each column of a dict must be a list: from pandas, use to_dict("list")')
        if any(issubclass(kind, Iterator) for kind in kinds):
            raise ValueError("each column of a dict must be a list, and not an iterator: use list()")
        return "the dict", list(source.items())
    if isinstance(source, list | tuple) and all(issubclass(kind, Mapping) for kind in set(map(type, source))):
        return "the list", _transposed(source)
    if hasattr(source, "get_columns"):
        return "the DataFrame", [(cells.name, cells) for cells in source.get_columns()]
    if hasattr(source, "__arrow_c_stream__") and (hasattr(source, "schema") or hasattr(source, "columns")):
        table = pa.table(source)
        return "the table", list(zip(table.column_names, table.columns, strict=True))
    raise ValueError(
        "the data must be a path, a list of paths, a DataFrame, an Arrow table, a dict of columns or a "
        f"list of dicts, got {type(source).__name__}"
    )


def _transposed(rows: Sequence[Mapping[Any, Any]]) -> list[tuple[Any, Any]]:
    if set(map(type, rows)) == {dict} and min(map(len, rows)) == max(map(len, rows)) > 1:
        with suppress(KeyError):  # quicker, if all have the same keys
            cells: list[Any] = []
            for row in map(itemgetter(*rows[0]), rows):
                cells += row
            return [(key, cells[n :: len(rows[0])]) for n, key in enumerate(rows[0])]
    return [(key, [row.get(key) for row in rows]) for key in dict.fromkeys(chain.from_iterable(rows))]


def column_text(cells: Any, spelling: int) -> Texts:
    if hasattr(cells, "iloc"):
        kind = cells.dtype
        if kind == "category":
            codes = cells.cat.codes.to_numpy()
            used, places = np.unique(codes, return_inverse=True)  # missing is -1, and so comes first
            texts = column_text(cells.cat.categories[used[used >= 0]].to_series(), spelling)
            return texts.take(pa.array(places - (used[0] < 0), mask=codes < 0)).fill_null("")
        arrow_lacks = (kind.kind in "Oc" and not hasattr(kind, "storage")) or hasattr(kind, "fill_value")
        if arrow_lacks:
            objects = cells.astype(object)
            return python_text(objects.map(object_text, na_action="ignore") if spelling == 1 else objects)
        cells = pa.array(cells)
    elif hasattr(cells, "to_arrow"):  # of polars
        cells = cells.to_list() if str(cells.dtype) in ("Object", "Int128", "UInt128") else cells.to_arrow()
    elif isinstance(cells, np.ma.MaskedArray):
        cells = cells.tolist()
    elif hasattr(cells, "__array__") and not isinstance(cells, pa.Array | pa.ChunkedArray):
        cells = np.asarray(cells)
        if cells.dtype.kind in "mM" and np.datetime_data(cells.dtype)[0] in ("h", "m"):  # which Arrow lacks
            cells = cells.astype(f"{cells.dtype.kind}8[s]")
        cells = pa.array(cells) if cells.ndim == 1 and cells.dtype.kind in "biufmM" else cells
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        return python_text(cells)
    exceptions = {1: frame_text, 2: whole_float32_text}.get(spelling)
    chunks = getattr(cells, "chunks", [cells])
    return pa.concat_arrays([arrow_text(chunk, exceptions) for chunk in chunks])
