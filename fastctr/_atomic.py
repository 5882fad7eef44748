"""The one way in which a file is written: it is whole, or else what was there before."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or a folder with all that it holds, to the disk."""
    for each in [*path.rglob("*"), path] if path.is_dir() else [path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a folder, as far as that can be done. It never fails."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def unused_name(path: Path) -> Path:
    """A path beside `path` that no leftover of another run has."""
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}")


def check_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a plain file: name a file to write")


def copy_permissions(source: Path, target: Path) -> None:
    """The mode, and as far as this user may give them, the group and the owner."""
    status = source.stat()
    with suppress(OSError):
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with suppress(PermissionError):  # on a file system that has no modes
        shutil.copymode(source, target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` in one step if the block succeeds.

    It takes the permissions of the file that it replaces, and is private until then.
    """
    check_writable(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    remove(partial)
    if partial.exists():
        partial = unused_name(partial)
    try:
        partial.touch(0o600 if path.exists() else 0o666)
        yield partial
        sync(partial)
        if path.exists():
            copy_permissions(path, partial)
        os.replace(partial, path)
    finally:
        remove(partial)
