"""Finding a source's files, and opening one as text."""

import glob
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".br": "brotli"}
BLOCK = 1 << 23  # characters
_MAX_LINE = 64 << 20


class File(NamedTuple):
    """`partitions` are the columns that its folders give, as in day=monday/part-0.parquet."""

    path: Path
    partitions: dict[str, str]


def files_of(source: Any) -> list[File] | None:
    """Those of a path, a pattern, a folder or a list of such, in order. None for any other source."""
    given = source if isinstance(source, list | tuple) else [source]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        return None
    return [file for each in given for file in _found(Path(each))]


def _found(path: Path) -> list[File]:
    if path.is_file():
        return [File(path, {})]
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} is not a regular file")
    if path.exists():
        root, pattern = path, os.path.join(glob.escape(str(path)), "**")
    else:
        root, pattern = next(p for p in path.parents if not re.search(r"[*?[]", str(p))), str(path)
    matched = [Path(name) for name in glob.glob(pattern, recursive=True)]
    if not path.exists():
        matched += [inner for folder in matched if folder.is_dir() for inner in folder.rglob("*")]
    files = []
    for each in sorted(set(matched), key=str):
        parts = each.relative_to(root).parts
        # Spark and Hive leave markers and checksums under such names, and empty parts.
        if each.is_file() and each.stat().st_size and not any(part[0] in "._" for part in parts):
            pairs = (unquote(part).split("=", 1) for part in parts[:-1] if "=" in part)
            files.append(File(each, {key: x.replace("__HIVE_DEFAULT_PARTITION__", "") for key, x in pairs}))
    if not files:
        raise FileNotFoundError(f"there is no file {'in ' * path.exists()}{path}")
    return files


def blocks(path: Path, encoding: str | None, size: int = BLOCK) -> Iterator[str]:
    """The text, in stretches of whole lines."""
    advice = 'save it as UTF-8, or set encoding, as to "cp1252" or "utf-16"'
    codec = CODECS.get(path.suffix.lower())
    with open(path, "rb") as raw, pa.input_stream(raw, compression=codec) as stream:
        try:
            file = io.TextIOWrapper(stream, encoding or "utf-8", newline="")
            block = file.read(size).removeprefix("\ufeff")
            while block:
                rest = file.readline(_MAX_LINE)
                if len(rest) == _MAX_LINE:
                    raise ValueError(
                        f"{path} has a line that is longer than the limit of {_MAX_LINE >> 20} MiB"
                    )
                if "\0" in block:
                    raise ValueError(
                        f"{path} holds NUL bytes, so it is not {file.encoding.upper()} text: {advice}"
                    )
                yield block + rest
                block = file.read(size)
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 20]
            raise ValueError(
                f"{path} is not {error.encoding.upper()} text, near {near!r}: {advice}"
            ) from None
        except LookupError:
            raise ValueError(f"there is no encoding {encoding!r}") from None
        except OSError as error:
            if not codec:
                raise
            raise ValueError(f"{path} is not a whole {codec} file: {error}") from None
