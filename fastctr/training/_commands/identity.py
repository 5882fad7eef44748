"""Telling whether a job is the one that an earlier run had."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ...data import read
from ...data._readers.files import File, files_of
from .._classes import code_digest, is_built_in
from .._engine.task import Job
from .._engine.types import Source
from .._store.damage import checksums


def job_identity(job: Job, out: Path) -> dict[str, Any]:
    """All that makes two jobs the same, under names that a message can give. No default is part of it."""
    identity: dict[str, Any] = {"the model": job.model.__name__}
    if not is_built_in(job.model):
        identity["the model's code"] = code_digest(job.model)
    if job.earlier is not None:
        # A job that replaced the model it started from is still the same job, and is not run twice.
        identity["the warm start"] = "in place" if starts_in_place(job, out) else checksums(job.earlier.root)
    for name, source in (("training", job.data), ("validation", job.valid), ("test", job.test)):
        identity[f"the {name} data"] = None if source is None else _digest(source)
    identity["[pcrec]"] = "pcrec" in job.config.given
    for name, table in job.config.given.items():
        identity |= {f"[{name}] {key}": value for key, value in table.items() if key != "device"}
    return json.loads(json.dumps(identity))


def starts_in_place(job: Job, out: Path) -> bool:
    return job.earlier is not None and job.earlier.folder.resolve() == out.resolve()


def _digest(source: Source) -> str:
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
