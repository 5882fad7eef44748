"""Choosing a source's reader, and naming its columns."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from ._arrow import text
from ._readers.delimited import read_delimited
from ._readers.files import CODECS, File, files_of
from ._readers.frames import read_frame
from ._readers.libfm import read_libfm, sniff
from ._readers.parquet import read_parquet
from ._readers.part import FORMATS, SPELLING, Options, Part
from ._store import Store
from ._table import Table, folded

_SUFFIXES = {f".{form}": form for form in FORMATS} | {".tsv": "csv", ".pq": "parquet", ".ffm": "libffm"}
_PANDAS_INDEX = "__index_level_0__"
_REFUSED = {
    "an Excel or OpenDocument workbook": (".xlsx", ".xlsm", ".xls", ".ods"),
    "an archive (zip, tar, 7z or xz)": (".zip", ".tar", ".tgz", ".7z", ".xz"),
    "JSON or JSON Lines": (".json", ".jsonl", ".ndjson"),
    "a Feather, ORC, Avro or pickle file": (".feather", ".arrow", ".orc", ".avro", ".pkl", ".pickle"),
}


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
    encoding: str | None = None,
    expect: Sequence[str] = (),
    like: Mapping[str, Any] | None = None,
) -> Table:
    """Read files or rows in memory. An option that is left out is inferred.

    Args:
        source: a file, a pattern, a folder or a list of such; a DataFrame of pandas or polars; an Arrow
            table; a dict of columns; or a list of dicts
        format: "csv" (any delimiter), "tsv", "parquet", "libfm" or "libffm"
        header: whether a delimited file starts with the names of its columns
        columns: names for the columns, in order. Without these or a header they are c0, c1 and so on.
        skip: the number of lines above the table
        quote: the character that quotes a cell, or "" if none does
        decimal: "," if numbers are written as 1,5
        encoding: of text that is not UTF-8, such as "cp1252" or "utf-16"
        expect: names, such as the label's. A first row that holds one of them is a header.
        like: the `layout` of an earlier table or of an encoder. A file with no header takes its names,
            less the labels' if it is that much short, and its quote, decimal mark and encoding carry over.
    """
    options = Options(format, header, delimiter, columns, skip, quote, decimal, encoding, expect, like or {})
    store, files = Store(), files_of(source)
    if files is None:
        if isinstance(source, list | tuple) and not source and like:
            source = {name: [] for name in like["columns"]}
        part = read_frame(source, options)
        names, layout = names_of(part, options)
        _add(store, part, names, names, {})
    else:
        part = _read_file(files[0].path, options)
        names, layout = names_of(part, options)
        everything = list(dict.fromkeys([*names, *files[0].partitions]))
        _add(store, part, names, everything, files[0].partitions)
        later = dataclasses.replace(options, like={**options.like, **layout, "columns": names})
        for file in files[1:]:
            _add_later(store, file, later, everything, files[0].path)
        names = everything
    store.flush()
    return Table(store, names, layout, part.source if not files or len(files) == 1 else _summary(files))


def _summary(files: list[File]) -> str:
    return f"{files[0].path} with {len(files) - 1:,} more files"


def _add_later(store: Store, file: File, options: Options, wanted: list[str], first: Path) -> None:
    part = _read_file(file.path, options)
    own = names_of(part, options)[0]
    if sorted(own) != sorted(wanted):
        by_fold = {folded(name): name for name in wanted}
        own = [name if name in by_fold.values() else by_fold.get(folded(name), name) for name in own]
    # pandas writes its index only into those parts whose rows were filtered.
    if differing := ({*own, *file.partitions} ^ set(wanted)) - {_PANDAS_INDEX}:
        raise ValueError(
            f"{file.path} and {first} differ in their columns: {', '.join(sorted(differing)[:20])}"
        )
    forms = {part.layout["format"], options.like["format"]}
    if len(forms) > 1 and forms & {"libfm", "libffm"}:
        raise ValueError(f"{file.path} and {first} cannot be read together, as {' and '.join(sorted(forms))}")
    _add(store, part, own, wanted, {_PANDAS_INDEX: "", **file.partitions})


def _add(store: Store, part: Part, own: list[str], wanted: list[str], partitions: dict[str, str]) -> None:
    source, place, typed = part.source, part.place, part.typed
    store.begin(
        lambda row: f"{source}, {place(row)}",
        lambda position: typed(own.index(wanted[position])) if wanted[position] in own else None,
    )
    for batch in part.batches:
        found = {key: pa.repeat(text(value), len(batch[0])) for key, value in partitions.items()}
        found |= dict(zip(own, batch, strict=True))
        store.add(pa.table([found[name] for name in wanted], wanted))


def _read_file(path: Path, options: Options) -> Part:
    form = options.format or _format(path, options)
    if form == "parquet":
        return read_parquet(path, options)
    if form in ("libfm", "libffm"):
        return read_libfm(path, form, options.encoding)
    return read_delimited(path, options)


def _format(path: Path, options: Options) -> str:
    suffix = (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()
    with path.open("rb") as file:
        magic = file.read(4)
    for kind, suffixes in _REFUSED.items():
        if suffix in suffixes or (magic == b"PK\3\4" and ".zip" in suffixes):
            raise ValueError(f"{path} is {kind}, which is not read: give its table as CSV or Parquet")
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if magic == b"PAR1":
        return "parquet"
    if options.like.get("format") in ("csv", "libfm", "libffm"):
        return options.like["format"]
    delimited = options.delimiter or options.columns or options.header
    return "csv" if delimited else sniff(path, options.encoding) or "csv"


def names_of(part: Part, options: Options) -> tuple[list[str], dict[str, Any]]:
    """The columns' names, and the layout, with those of the source's own names that they replaced."""
    found, width, given, like = part.names, part.width, options.columns, options.like
    if found and part.layout["format"] in ("libfm", "libffm"):
        return found, part.layout
    if found == [str(n) for n in range(width)]:  # as pandas names bare columns
        found = None
    elif found and all(name.isdecimal() and f"c{name}" in like.get("columns", ()) for name in found):
        found = [f"c{name}" for name in found]  # some of those, or in another order
    own = [name.strip() or f"c{n}" for n, name in enumerate(found or [""] * width)]
    renamed = {folded(old): new for old, new in like.get("renamed", {}).items()} | like.get("renamed", {})
    names = [renamed.get(name, renamed.get(folded(name), name)) for name in own]
    # Names that an earlier table had are matched, in whatever order they come.
    matched = found and given and list(given) == like.get("columns")
    matched = matched and not set(map(folded, names)).isdisjoint(map(folded, given or ()))
    expected = given or (None if found else like.get("columns"))
    if expected and not matched:
        unlabelled = [name for name in expected if name not in options.labels]
        names = [str(name) for name in (unlabelled if len(unlabelled) == width else expected)]
        if len(names) != width:
            raise ValueError(
                f"{part.source} has {width} columns, but {len(names)} are expected: set columns to the names "
                f"of those that it has, from {', '.join(names[:50])}"
            )
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{part.source} has {count} columns named {name!r}: rename them, or set columns")
    replaced = found and own != names and len(set(own)) == width
    layout = part.layout | ({"spelling": SPELLING} if options.spelling == SPELLING else {})
    return names, layout | ({"renamed": dict(zip(own, names, strict=True))} if replaced else {})
