"""Whole columns that have a role other than that of a feature: a weight, a group, a time or a rating."""

import re
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._arrow import as_numpy, matching
from ._cells import FALSE, JOINT, NUMBER, TRUE, among, numbers, plain_numbers
from ._table import Cells, Table
from ._times import instants

NO_GROUP = -1


def filled(table: Table, name: str, role: str, written: bool = False) -> Cells:
    """A column in which no cell may be empty."""
    cells = _cells(table, name, role, written)
    if (empty := among(cells.texts, [""])).any():
        raise table._error(int(empty[cells.places].argmax()), f"the {role} is empty")
    return cells


def sample_weights(table: Table, name: str) -> np.ndarray:
    cells = filled(table, name, f"weight in column {name!r}")
    weights = numbers(cells.texts)
    _require(table, "weight", cells, ~np.isnan(weights), f"in column {name!r} is not a finite number")
    _require(table, "weight", cells, weights >= 0, f"in column {name!r} is negative")
    return weights[cells.places]


def group_ids(table: Table, name: str) -> np.ndarray:
    """A number for each row's group, or NO_GROUP if its cell is empty."""
    texts, places = _cells(table, name, "group")
    return np.where(among(texts, [""])[places], NO_GROUP, places)


def ratings(table: Table, name: str) -> np.ndarray:
    texts, places = cells = filled(table, name, "rating")
    found = np.select([among(texts, TRUE), among(texts, FALSE)], [1, 0], plain_numbers(texts))
    _require(table, "rating", cells, ~np.isnan(found), "is not a number")
    return found[places]


def time_ranks(
    table: Table, name: str, *, advice: str, pattern: str | None = None, day_first: bool | None = None
) -> np.ndarray:
    """Each row's rank among the times. They are compared exactly: a double would tie nanoseconds.

    `advice` says how to have a date of another form read.
    """
    texts, places = cells = filled(table, name, "time", written=pattern is not None)
    if not len(places):
        return places
    if pattern is not None:
        times = [_parsed_time(cell, pattern) for cell in texts.to_pylist()]
        fits = np.array([time is not None for time in times])
        _require(table, "time", cells, fits, f"does not fit {pattern!r}")
        keys = np.array(times, object)
    elif (numeric := matching(texts, NUMBER))[places[0]]:
        _require(table, "time", cells, numeric, "is not a number, as the first is")
        whole = matching(texts, r"-?\d{1,18}").all()
        keys = as_numpy(texts.cast("int64")) if whole else np.array(list(map(Decimal, texts.to_pylist())))
    else:
        dated, seconds, nanoseconds = instants(texts, day_first)
        _require(table, "time", cells, dated, f"is not a date such as 2024-12-31 23:59:59: {advice}")
        keys = np.unique(seconds, return_inverse=True)[1] * 10**9 + nanoseconds
    return np.unique(keys, return_inverse=True)[1][places]


def kept_column(table: Table, name: str, typed: bool) -> pa.Array | pa.ChunkedArray:
    """To write beside the scores: as the source wrote it, or if `typed`, in its own type where it has one."""
    if typed and (own := table._store.typed(table._position(table._name(name)))) is not None:
        return own.filter(table._kept)
    texts, places = _cells(table, name, "kept column", written=True)
    return pc.replace_substring(pc.utf8_rtrim(texts, JOINT), JOINT, "|").take(places).cast(pa.string())


def _cells(table: Table, name: str, role: str, written: bool = False) -> Cells:
    if table._sparse and table._name(name) != "label":
        raise ValueError(f"the entries of a {table.layout['format']} file cannot be the {role}")
    return table._cells(table._name(name), written)


def _require(table: Table, role: str, cells: Cells, valid: np.ndarray, problem: str) -> None:
    if not valid.all():
        row = int(valid[cells.places].argmin())
        raise table._error(row, f"the {role} {cells.texts[cells.places[row]].as_py()!r} {problem}")


def _parsed_time(cell: str, pattern: str) -> datetime | None:
    try:
        return datetime.strptime(cell, pattern)
    except (ValueError, re.error) as error:
        if isinstance(error, re.error) or "in format" in str(error):
            raise ValueError(f"[matching] time_format: {error}") from None
        return None
