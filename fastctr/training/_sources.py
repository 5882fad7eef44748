"""Telling whether a source of rows is the one that an earlier run had."""

import hashlib

from ..data import read
from ..data._readers.files import File, files_of
from ._task import Source


def digest(source: Source) -> str:
    """Of the contents, whatever the files' names."""
    found = hashlib.sha256()
    if files := files_of(source):
        if len(files) == 1 and not files[0].partitions:
            return _file_digest(files[0])
        found.update(repr([(file.partitions, _file_digest(file)) for file in files]).encode())
    elif hasattr(source, "iloc") and source.ndim == 2:
        from pandas.util import hash_pandas_object

        for name, column in source.items():
            nested = column.dtype == object or getattr(column.dtype, "type", None) in (list, dict)
            cells = column.astype(str) if nested else column  # a list has no hash
            found.update(repr(name).encode() + hash_pandas_object(cells, index=False).to_numpy().tobytes())
    else:
        table = read(source)
        for name in table.columns:
            for texts, places in (rows.as_written(name) for rows in table._rows()):
                found.update(repr((name, texts.to_pylist())).encode() + places.tobytes())
    return found.hexdigest()


def _file_digest(file: File) -> str:
    found = hashlib.sha256()
    with open(file.path, "rb") as opened:
        while block := opened.read(1 << 20):
            found.update(block)
    return found.hexdigest()
