"""Choosing a source's reader, and naming its columns."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from . import _csv, _libfm
from ._sql import JOINT, Connection, cleaned, one_file, text
from ._table import Origin, Staged, Table
from ._text import check_whole

_FORMATS = ("csv", "tsv", "parquet", "libfm", "libffm")
_DELIMITERS = "\t;,|"  # the least likely to stand inside a cell first
_SUFFIXES = {f".{form}": form for form in _FORMATS} | {".tsv": "csv", ".pq": "parquet", ".ffm": "libffm"}


def read(
    source: Any,
    *,
    format: str | None = None,
    header: bool | None = None,
    delimiter: str | None = None,
    columns: Sequence[str] | None = None,
    skip: int | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    like: Mapping[str, Any] | None = None,
) -> Table:
    """Read a file or a pandas DataFrame. An option that is left out is inferred.

    Args:
        format: "csv" (any delimiter), "tsv", "parquet", "libfm" or "libffm"
        header: whether a delimited file starts with the names of its columns
        columns: names for the columns, in order. Without these or a header they are c0, c1 and so on.
        skip: the number of lines above the table
        quote: the character that quotes a cell, or "" if none does
        decimal: "," if numbers are written as 1,5
        like: the `layout` of an earlier table or of an encoder. A file with no header takes its names,
            less the label's if it is a column short, and its quote and decimal mark carry over.
    """
    like = like or {}
    _check(format, header, delimiter, columns, skip, quote, decimal)
    staged = Staged()
    with staged.connect() as connection:
        if hasattr(source, "iloc"):
            origin, found = Origin("the DataFrame"), _stage_frame(connection, staged, source)
            names, layout = _names(origin, found, len(found), columns, like)
            return Table(staged, names, {"format": "dataframe", **layout}, origin)

        path = _existing(source)
        form = format or _format(path, like, delimited=bool(delimiter or columns or header))
        if form == "parquet":
            origin, found = Origin(str(path)), _stage_parquet(connection, staged, path)
            names, layout = _names(origin, found, len(found), columns, like)
            return Table(staged, names, {"format": form, **layout}, origin)
        check_whole(path)
        if form in ("libfm", "libffm"):
            _libfm.stage(connection, staged, path, form)
            origin = Origin(str(path), partial(_libfm.place, path))
            return Table(staged, list(_libfm.COLUMNS), {"format": form}, origin)

        quotes_assumed, labelled = quote is None, like.get("header") is not False
        quote = like.get("quote", '"') if quote is None else quote
        decimal = decimal or like.get("decimal", ".")
        delimiters = delimiter or ("\t" if form == "tsv" else like.get("delimiter", " ") + _DELIMITERS)
        if quote and quote in delimiters:
            raise ValueError(f"quote must not be a delimiter, got {quote!r}")
        file, head = _csv.sniff(path, delimiters, quote, skip, header, labelled)
        if header is None:
            known = {*(columns or like.get("columns", ())), *like.get("renamed", ())}
            named = 2 * len(known.intersection(head[0])) > len(head[0])
            header = named or _csv.has_header(head, labelled)
        file = file.with_header(head[0]) if header else file
        origin = Origin(str(path), file.place)
        names, layout = _names(origin, head[0] if header else None, file.width, columns, like)
        file.stage(connection, staged, decimal, quotes_assumed)
        layout |= {"header": header, "delimiter": file.delimiter, "quote": quote, "decimal": decimal}
        return Table(staged, names, {"format": "csv", **layout}, origin)


def _check(form: Any, header: Any, delimiter: Any, columns: Any, skip: Any, quote: Any, decimal: Any) -> None:
    for name, value, holds, wanted in (
        ("format", form, form in _FORMATS, "one of " + ", ".join(_FORMATS)),
        ("header", header, isinstance(header, bool), "true or false"),
        ("delimiter", delimiter, isinstance(delimiter, str) and len(delimiter) == 1, "one character"),
        ("columns", columns, isinstance(columns, list | tuple), "a list of names"),
        ("skip", skip, isinstance(skip, int) and skip >= 0, "a number of lines"),
        ("quote", quote, isinstance(quote, str) and len(quote) <= 1, "one character or empty"),
        ("decimal", decimal, decimal in (".", ","), "'.' or ','"),
    ):
        if value is not None and not holds:
            raise ValueError(f"{name} must be {wanted}, got {value!r}")


def _existing(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"the data must be a path or a pandas DataFrame, got {type(source).__name__}")
    path = Path(source)
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    return path


def _format(path: Path, like: Mapping[str, Any], delimited: bool) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return "parquet"
    if like.get("format") in ("csv", "libfm", "libffm"):
        return like["format"]
    return "csv" if delimited else _libfm.sniff(path) or "csv"


def _names(
    origin: Origin, found: list[str] | None, width: int, given: Sequence[str] | None, like: Mapping[str, Any]
) -> tuple[list[str], dict[str, Any]]:
    """The columns' names, and for the layout, which of the source's own they replaced."""
    if found == [str(n) for n in range(width)]:  # as pandas names bare columns
        found = None
    elif found and all(name.isdecimal() and f"c{name}" in like.get("columns", ()) for name in found):
        found = [f"c{name}" for name in found]  # some of those, or in another order
    own = [name.strip() or f"c{n}" for n, name in enumerate(found or [""] * width)]
    names = [like.get("renamed", {}).get(name, name) for name in own]
    # Names that an earlier table had are matched, in whatever order they come.
    matched = found and given and list(given) == like.get("columns") and not set(names).isdisjoint(given)
    expected = given or (None if found else like.get("columns"))
    if expected and not matched:
        unlabelled = [name for name in expected if name != like.get("label")]
        names = [str(name) for name in (unlabelled if len(unlabelled) == width else expected)]
        if len(names) != width:
            raise ValueError(
                f"{origin.name} has {width} columns, but {len(names)} are expected: set columns to the names "
                f"of those that it has, from {', '.join(names[:50])}"
            )
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{origin.name} has {count} columns named {name!r}: rename them, or set columns")
    renamed = found and own != names and len(set(own)) == width
    return names, {"renamed": dict(zip(own, names, strict=True))} if renamed else {}


def _stage_frame(connection: Connection, staged: Staged, frame: Any) -> list[str]:
    import pandas as pd

    if frame.ndim != 2 or not frame.shape[1]:
        raise ValueError("the DataFrame has no columns")
    renamed = frame.set_axis([f"c{n}" for n in range(frame.shape[1])], axis=1)
    for name, kind in renamed.dtypes.items():
        # DuckDB lacks these types. For objects, it would guess one, and round long integers to doubles.
        held = kind.categories.dtype if isinstance(kind, pd.CategoricalDtype) else kind
        if kind == "object" or isinstance(held, pd.IntervalDtype | pd.PeriodDtype | pd.SparseDtype):
            renamed[name] = renamed[name].astype(object).map(_as_text, na_action="ignore").astype("string")
    connection.register("frame", renamed)
    _stage_typed(connection, staged, "frame")
    return [str(name) for name in frame.columns]


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim):
        return "".join(f"{item}{JOINT}" for item in cell if item is not None)
    return str(cell)


def _stage_parquet(connection: Connection, staged: Staged, path: Path) -> list[str]:
    try:
        return _stage_typed(connection, staged, "read_parquet($1, hive_partitioning = false)", one_file(path))
    except duckdb.Error as error:
        raise ValueError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from error


def _stage_typed(connection: Connection, staged: Staged, source: str, *parameters: object) -> list[str]:
    """Typed cells become the text that a CSV file would hold."""
    described = connection.execute(f"DESCRIBE FROM {source}", parameters).fetchall()
    texts = []
    for n, (_, kind, *_) in enumerate(described):
        cell = f"trim(s{n}::VARCHAR)"
        if kind in ("FLOAT", "DOUBLE"):
            whole = f"s{n} = trunc(s{n}) AND abs(s{n}) < 1e30"
            cell = f"CASE WHEN {whole} THEN s{n}::HUGEINT::VARCHAR WHEN NOT isnan(s{n}) THEN {cell} END"
        elif kind.endswith("]"):
            cell = f"nullif(array_to_string(s{n}, {text(JOINT)}), '') || {text(JOINT)}"
        texts.append(f"{cell} AS t{n}")
    cells = ", ".join(f"{cleaned(f't{n}')} AS c{n}" for n in range(len(texts)))
    source += f" AS given({', '.join(f's{n}' for n in range(len(texts)))})"
    staged.write(connection, f"SELECT {cells} FROM (SELECT {', '.join(texts)} FROM {source})", *parameters)
    return [name for name, *_ in described]
