"""Typed cells become the text that a CSV file would hold."""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import TEXT, Texts, as_numpy, each, rewritten, text
from .._cells import JOINT, bytes_text
from .._times import duration_text, without_zero_fraction

ROWS = 1 << 16  # at a time
_IS_COLUMN = {list: True, tuple: True, pa.ChunkedArray: True, str: False, int: False, float: False}
Exceptions = Callable[[pa.Array], Texts | None]  # the text of the types that it writes in its own way


def arrow_text(cells: pa.Array, exceptions: Exceptions | None = None) -> Texts:
    kind, types = cells.type, pa.types
    if exceptions and (own := exceptions(cells)) is not None:
        return own
    if kind == TEXT and not cells.null_count:
        return cells
    if isinstance(kind, pa.BaseExtensionType) and kind.extension_name.startswith("pandas."):
        return python_text(cells.to_pandas(types_mapper=lambda _: kind.to_pandas_dtype()))
    if types.is_dictionary(kind):
        values = cells.dictionary.cast(TEXT) if kind.value_type == pa.string_view() else cells.dictionary
        return arrow_text(values.take(cells.indices), exceptions)
    if kind == pa.float32() and (np.abs(as_numpy(cells)) > 2**24).any():  # its shortest decimal, as in CSV
        return float_text(cells.cast(TEXT).cast(pa.float64()))
    if types.is_floating(kind):
        return float_text(cells.cast(pa.float32()) if kind == pa.float16() else cells)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        offsets = np.concatenate([[0], as_numpy(pc.list_value_length(cells).fill_null(0)).cumsum()])
        ended = pc.binary_join_element_wise(arrow_text(cells.flatten(), exceptions), text(""), text(JOINT))
        return pc.binary_join(pa.LargeListArray.from_arrays(offsets, ended), text(""))
    if types.is_timestamp(kind) or types.is_time(kind):
        zoned = getattr(kind, "tz", None)
        clocks = without_zero_fraction((cells.cast(pa.timestamp(kind.unit)) if zoned else cells).cast(TEXT))
        return pc.binary_join_element_wise(clocks, text("+00" if zoned else ""), text("")).fill_null("")
    if types.is_duration(kind):
        unit = 1000 ** ("ns", "us", "ms", "s").index(kind.unit)
        return each(lambda count: duration_text(count * unit))(cells.cast(pa.int64()))
    if "binary" in str(kind) and not types.is_nested(kind):
        return each(bytes_text)(cells)
    if types.is_nested(kind) or types.is_interval(kind) or isinstance(kind, pa.BaseExtensionType):
        return python_text(cells.to_pylist())
    texts = cells.cast(TEXT)
    return pc.coalesce(texts, text("")) if texts.null_count else texts


def float_text(cells: pa.Array) -> Texts:
    """As Python writes them, but whole numbers as integers."""
    values = as_numpy(cells).astype(np.float64)
    size, gaps = np.abs(values), np.isnan(values)
    whole = (values == np.floor(values)) & (size < 1e30)
    if (gaps | (whole & (size < 1e18))).all():
        return arrow_text(pa.array(np.where(gaps, 0, values).astype(np.int64), mask=gaps))
    texts = pc.if_else(gaps, text(""), cells.cast(TEXT))
    small, large = whole & (size < 1e18), whole & (size >= 1e18)
    texts = rewritten(texts, small, lambda _: pa.array(values[small].astype(np.int64)).cast(TEXT))
    texts = rewritten(texts, large, lambda _: python_text(map(int, values[large])))
    return rewritten(texts, ~whole & ((size < 1e-4) | (size >= 1e9)), each(lambda cell: repr(float(cell))))


def is_column(cells: Any) -> bool:
    """Or else it is one value for all rows."""
    if (known := _IS_COLUMN.get(type(cells))) is not None:
        return known
    return isinstance(cells, Sized) and not isinstance(cells, str | bytes) and getattr(cells, "ndim", 1) > 0


def python_text(cells: Any) -> Texts:
    return pa.array(cell_texts(cells), TEXT)


def cell_texts(cells: Any) -> list[str]:
    return [cell if type(cell) is str else "" if cell is None else _cell_text(cell) for cell in cells]


def _cell_text(cell: Any) -> str:
    if type(cell) in (int, float):
        return str(cell) if cell == cell else ""
    if isinstance(cell, str):  # the characters, also of an enum's member
        return str.__str__(cell)
    if isinstance(cell, np.timedelta64):
        return arrow_text(pa.array(np.array([cell], "m8[ns]")))[0].as_py()
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        return JOINT.join([*cell_texts(cell), ""])
    if isinstance(cell, set | frozenset):
        return _cell_text(sorted(map(_cell_text, cell)))
    # pandas's NA is neither equal nor unequal to itself.
    return "" if cell is None or type(cell).__name__ == "NAType" or cell != cell else str(cell)
