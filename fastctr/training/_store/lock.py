"""A lock between processes that leaves no file behind."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..._atomic import remove, unused_name


@contextmanager
def locked(path: Path, complaint: str) -> Iterator[None]:
    """Holds the lock, or raises a ValueError with `complaint` if another process does.

    The file loses its name while it is still held, and is deleted only once it is closed, as NFS needs. So a
    newcomer's lock counts only if the name still leads to the file that it found.
    """
    released = unused_name(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(remove, released)
        try:
            path.touch()
            found = path.stat()
            stack.enter_context(FileLock(path, blocking=False))
            is_ours = os.path.samestat(found, path.stat())
        except (Timeout, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise ValueError(complaint)
        try:
            yield
        finally:
            with suppress(OSError):
                os.rename(path, released)
