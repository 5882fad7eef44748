"""Telling that a saved file is not as it was written: by its checksum, or by the shape of its JSON."""

import json
import reprlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CHANGED = "it has changed since it was written"


class DamagedError(ValueError):
    """A file is missing, cut short or edited."""


def damaged(path: Path, problem: object) -> DamagedError:
    return DamagedError(f"{path} is damaged: {problem}")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """For a block that reads `path`: what a missing file, a missing key or a wrong value raises is damage."""
    try:
        yield
    except DamagedError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise damaged(Path(error.filename or path), "the file is missing") from None
    except KeyError as error:
        raise damaged(path, f"it has no {error}") from error
    except (ValueError, TypeError, IndexError) as error:
        raise damaged(path, error) from error


def file_checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def checksums(folder: Path) -> dict[str, int]:
    """Of each file in the folder or below it."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): file_checksum(path) for path in files}


def check_files(folder: Path, expected: dict[str, int]) -> None:
    """Raises unless the files are as they were when `checksums` gave `expected`."""
    for name, checksum in expected.items():
        with blaming(folder / name):
            if file_checksum(folder / name) != checksum:
                raise ValueError(CHANGED)


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    """With a checksum of its other keys."""
    unsealed = {key: value for key, value in content.items() if key != "checksum"}
    as_read = json.loads(json.dumps(unsealed))  # JSON's keys are text, which may sort in another order
    return unsealed | {"checksum": zlib.crc32(json.dumps(as_read, sort_keys=True).encode())}


def check_seal(content: dict[str, Any], path: Path) -> None:
    """Raises unless `content`, which was read from `path`, is as `sealed` returned it."""
    if content.get("checksum") != sealed(content)["checksum"]:
        raise damaged(path, CHANGED)


def check_shape(value: Any, shape: Any, name: str = "its content") -> None:
    """Raises a ValueError unless a value from JSON has the shape.

    A shape is a type or a union of types, `[shape]` for a list of such, or a dict of the shapes of the keys
    that must be there.
    """
    kind = type(shape) if isinstance(shape, dict | list) else shape
    if not isinstance(value, kind):
        raise ValueError(f"{name} has the wrong type: {reprlib.repr(value)}")
    if isinstance(shape, dict):
        for key, inner in shape.items():
            if key not in value:
                raise ValueError(f"{name} has no {key!r}")
            check_shape(value[key], inner, repr(key))
    elif isinstance(shape, list):
        (inner,) = shape
        if not isinstance(inner, dict | list):  # One entry of each type will do: a vocabulary has millions.
            value = dict(zip(map(type, value), value, strict=True)).values()
        for entry in value:
            check_shape(entry, inner, f"an entry of {name}")
