"""Opening a text file, for its first lines and for finding the line of an error."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def compression(path: Path) -> str:
    return "gzip" if path.suffix.lower() == ".gz" else "none"


@contextmanager
def lines(path: Path) -> Iterator[IO[str]]:
    opener = gzip.open if compression(path) == "gzip" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise ValueError(f"{path} is not UTF-8 text, near {near!r}: save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None


def check_whole(path: Path) -> None:
    """DuckDB before 2.0 takes a gzip file that was cut short for a shorter file."""
    if compression(path) == "gzip":
        with lines(path) as file:
            while file.read(1 << 20):
                pass
