"""Clean-up deletes nothing that is in use, as NFS needs, and never fails a run."""

import errno
import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from fastctr.training import load
from fastctr.training._engine import loop as _loop
from fastctr.training._store.lock import locked

from .clicks import fit


def in_use():
    """The paths that this process has mapped or open."""
    paths = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            paths.add(os.readlink(descriptor))
    return paths


@pytest.fixture
def deleted(monkeypatch):
    """For each file that is deleted, whether it was in use."""
    if not Path("/proc/self/maps").exists():
        pytest.skip("needs /proc")
    found, unlink = {}, os.unlink

    def watch(name, *, dir_fd=None):
        path = os.path.realpath(name if dir_fd is None else f"/proc/self/fd/{dir_fd}/{name}")
        if os.path.exists(path):
            found[path] = path in in_use()
        unlink(name, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", watch)
    return found


def stop(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize("ending", ["finished", "diverged", "interrupted", "refused"])
def test_no_file_is_deleted_while_it_is_mapped_or_locked(ending, clicks, tmp_path, deleted, monkeypatch):
    out = tmp_path / "out"
    if ending == "finished":
        fit(clicks, out)
    elif ending == "diverged":
        with pytest.raises(FloatingPointError):
            fit(clicks, out, training={"learning_rate": 1e30})
    elif ending == "refused":
        with pytest.raises(ValueError, match="no dense columns"):
            fit(clicks, out, features={"dense": ["price"]})
    else:
        monkeypatch.setattr(_loop.Learner, "step", stop)
        with pytest.raises(KeyboardInterrupt):
            fit(clicks, out)
    assert any("/data/" in path for path in deleted)
    assert any("/lock" in path for path in deleted)
    assert [path for path, used in deleted.items() if used] == []
    assert not (out / ".unfinished").exists()


def test_what_cannot_be_deleted_fails_no_run_and_goes_later(clicks, tmp_path, monkeypatch):
    out, unlink = tmp_path / "out", os.unlink
    out.mkdir()
    (out / ".partial.metrics.json").mkdir()
    (out / ".partial.metrics.json/left").touch()

    def busy(name, *, dir_fd=None):
        path = Path(name if dir_fd is None else f"/proc/self/fd/{dir_fd}/{name}").resolve()
        if path.exists() and path.is_relative_to(out):
            raise OSError(errno.EBUSY, "Device or resource busy", name)
        unlink(name, dir_fd=dir_fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", busy)
        fit(clicks, out)
        results = fit(clicks, out, "LR", overwrite=True)
        assert fit(clicks, out, "LR") == results
    assert type(load(out).model).__name__ == "LR"
    assert fit(clicks, out, "LR") == results
    assert {path.name for path in out.iterdir()} == {"model", "metrics.json"}


def test_a_lock_on_a_file_that_has_just_been_released_does_not_count(tmp_path, monkeypatch):
    path, flock, holders = tmp_path / "lock", fcntl.flock, ExitStack()
    holders.enter_context(locked(path, "taken"))

    def change_holder_then_lock(*arguments):  # between the newcomer's open and its flock
        monkeypatch.undo()
        holders.close()
        holders.enter_context(locked(path, "taken"))
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", change_holder_then_lock)
    with holders, pytest.raises(ValueError, match="taken"), locked(path, "taken"):
        pass
    assert not list(tmp_path.iterdir())
