"""A lock between processes, whose file is deleted only once it is closed, as NFS needs."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ._files import remove, unused_name

_ATTEMPTS = 10  # each lost to a holder that was just leaving


@contextmanager
def locked(path: Path, complaint: str) -> Iterator[None]:
    """Holds the lock, or raises a ValueError with `complaint` if another process does."""
    file, released = _acquire(path, complaint), unused_name(path)
    try:
        yield
    finally:
        # The file loses its name while it is still held, so nobody can take the lock through it afterwards.
        with suppress(OSError):
            os.rename(path, released)
        with suppress(OSError):
            file.close()
        remove(released)


def _acquire(path: Path, complaint: str) -> BinaryIO:
    for _ in range(_ATTEMPTS):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError), ExitStack() as unless_acquired:
            file = unless_acquired.enter_context(open(path, "ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                break
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                unless_acquired.pop_all()
                return file
    raise ValueError(complaint)
