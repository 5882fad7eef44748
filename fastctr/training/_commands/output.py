"""Tables of results, in the format that a file's name says."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._atomic import replacing
from .._extra import require_extra

Columns = Mapping[str, Any]  # by name: Arrow arrays, NumPy arrays or lists

_PARQUET = {".parquet", ".pq"}
_REFUSED = {
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"),
    *(".json", ".jsonl", ".ndjson", ".xml", ".html", ".yaml", ".yml", ".toml"),
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".xz", ".lzma", ".gzip", ".zstd", ".snappy"),
    *(".arrow", ".feather", ".ipc", ".orc", ".avro", ".db", ".sqlite", ".duckdb"),
    *(".npy", ".npz", ".pkl", ".pickle", ".pt", ".h5", ".hdf5", ".safetensors", ".onnx"),
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_BLOCK = 1 << 16  # rows turned into text at a time


@contextmanager
def table_writer(out: str | os.PathLike[str], source: object) -> Iterator[Callable[[Columns], None]]:
    """Yields the function that writes the table, which becomes `out` if the block succeeds.

    A name that will not do, such as that of the data `source`, is refused before the block runs.
    """
    require_extra()
    path = Path(out)
    from ...data._readers.files import files_of

    write = _writer(path)
    if any(file.path.resolve() == path.resolve() for file in files_of(source) or ()):
        raise ValueError(f"{out} is the data: name another file to write")
    with replacing(path) as file:
        yield partial(write, file)


def is_parquet(out: str | os.PathLike[str]) -> bool:
    return Path(out).suffix.lower() in _PARQUET


def _writer(path: Path) -> Callable[[Path, Columns], None]:
    from ...data._readers.files import CODECS

    compression = CODECS.get(path.suffix.lower())
    suffixes = path.suffixes[-2:] if compression else path.suffixes[-1:]
    named = "".join(suffixes).lower()
    if is_parquet(path):
        return _write_parquet
    form = suffixes[0].lower() if len(suffixes) > bool(compression) else ""
    if form in _REFUSED or form in _PARQUET or form in CODECS:
        raise ValueError(
            f"{path}: fastctr does not write {named} files. Name a .csv, .tsv or .parquet file. The first "
            f"two may add one of {', '.join(CODECS)}"
        )
    return partial(_write_text, delimiter="\t" if form == ".tsv" else ",", compression=compression)


def _write_parquet(path: Path, columns: Columns) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table(columns), path)


def _write_text(path: Path, columns: Columns, *, delimiter: str, compression: str | None) -> None:
    import pyarrow as pa

    with pa.output_stream(path, compression=compression) as stream:
        for text in delimited(columns, delimiter):
            stream.write(text.encode())


def delimited(columns: Columns, delimiter: str) -> Iterator[str]:
    """The header's line, and then blocks of the rows' lines. No cell can run as a spreadsheet's formula."""
    import pyarrow as pa

    # Arrow's writer quotes all text or none, and Python's may leave a carriage return bare.
    needs_quotes = re.compile(f'[{delimiter}"\r\n]').search

    def cell(value: object) -> str:
        if isinstance(value, float):
            # Nine digits hold a probability or a float32. A regression's score may need more.
            return f"{value:.9g}" if abs(value) <= 1 or np.float32(value).item() == value else repr(value)
        text = "" if value is None else str(value)
        if text.startswith(_FORMULA_STARTS) and not _PLAIN_NUMBER.fullmatch(text):
            text = f"'{text}"
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text

    yield delimiter.join(map(cell, columns)) + "\n"
    for block in pa.table(columns).to_batches(_BLOCK):
        cells = [map(cell, column.to_pylist()) for column in block.columns]
        yield "".join(delimiter.join(row) + "\n" for row in zip(*cells, strict=True))
