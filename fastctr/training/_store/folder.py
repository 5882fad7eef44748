"""The model folder, and how a run takes it over without ever leaving it short of a whole model.

DIR/model/            model.json, weights.safetensors and the task's files. It appears by one rename.
DIR/metrics.json      with curves.png, drawn from model.json
DIR/.unfinished/      only while a run is under way, or was cut short
    lock              held by the run that is under way
    run/              job.json, the encoded data/, and a checkpoint for each stage
    previous/         the earlier model, between the two renames that replace it
    anything else     half written or discarded, under a name that is used once, and deleted when it can be

model.json and job.json hold the format, the job, and checksums of themselves and of the files beside them.
A job is all that makes two runs the same, under names that a message can give.
"""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from ... import __version__
from ..._atomic import remove, sync, unused_name
from .damage import DamagedError, blaming, check_files, check_seal, check_shape, checksums, sealed
from .files import load_tree, read_json, write_json
from .lock import locked
from .migrations import job_from_format_1, manifest_from_format_1

FORMAT = 3
MANIFEST, WEIGHTS = "model.json", "weights.safetensors"
_JOB = "job.json"
_TASK_FILES = ("ctr.json", "matching.json")
_ADVICE = "choose another folder, or pass --overwrite (in Python, overwrite=True)"
_T = TypeVar("_T")
_log = logging.getLogger("fastctr")


def onnx_data(graph: Path) -> Path:
    """The file for the weights that do not fit into an ONNX graph's own."""
    return graph.with_name(f"{graph.name}.data")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.metrics, self.curves = self.path / "metrics.json", self.path / "curves.png"
        self.onnx = self.path / "model.onnx"
        self._derived = (self.metrics, self.curves, self.onnx, onnx_data(self.onnx))
        self._model, self._work = self.path / "model", self.path / ".unfinished"
        self._run, self._previous, self._lock = (self._work / name for name in ("run", "previous", "lock"))
        self.data = self._run / "data"

    def checkpoint(self, stage: str) -> Path:
        return self._run / f"{stage}.safetensors"

    def open(self, given: Collection[str] = ()) -> tuple[Path, dict[str, Any]]:
        """Where the model's files are, and its manifest, in this release's form. The files are checked.

        `given` has the keys of a job that the manifest's is to be compared with.
        """
        root = next((path for path in (self._model, self._previous) if _is_model(path)), None)
        if root is None:
            if (self._model / MANIFEST).exists():
                raise ValueError(f"{self._model / MANIFEST} was not written by fastctr")
            if self._run.exists():
                raise ValueError(
                    f"the run in {self.path} has not finished: the same train command resumes it"
                )
            raise FileNotFoundError(f"{self.path} holds no model: there is no {self._model / MANIFEST}")
        with blaming(root / MANIFEST):
            manifest = read_json(root / MANIFEST)
            check_shape(manifest, {"format": int, "fastctr": str})
            if manifest["format"] == 1:
                return root, manifest_from_format_1(manifest, root, given)
        self._refuse_newer(manifest)
        check_seal(manifest, root / MANIFEST)
        check_files(root, manifest["files"])
        return root, manifest

    def undisturbed(self, read: Callable[[], _T]) -> _T:
        """The result of `read`, which runs again if a run replaces the model meanwhile."""
        while True:
            before = self._stamp()
            try:
                result = read()
            except (ValueError, OSError):
                if self._stamp() == before:
                    raise
            else:
                if self._stamp() == before:
                    return result

    def copy_model(self, manifest: dict[str, Any], target: Path) -> None:
        """Copy the model's files, which must still be those that `manifest` came from."""

        def copy() -> None:
            root, found = self.open()
            if found != manifest:
                raise ValueError(f"another run has replaced the model in {self.path}: start again")
            shutil.rmtree(target, ignore_errors=True)
            for file in filter(Path.is_file, root.rglob("*")):  # without their modes, which may be read-only
                (target / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target / file.relative_to(root))

        self.undisturbed(copy)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out. At the end, the work is cleared away unless there is a run to resume."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file: name a folder for the model")
        removed_if_empty = [self._work] if self.path.exists() else [self._work, self.path]
        try:
            with locked(self._lock, f"another run is training into {self.path}"):
                self._undo_half_a_swap()
                self._sweep()
                try:
                    yield
                finally:
                    self._tidy()
        finally:
            for path in removed_if_empty:
                with suppress(OSError):
                    path.rmdir()

    def finished(self, job: dict[str, Any], overwrite: bool, may_replace: bool) -> dict[str, Any] | None:
        """The manifest, if this job's model is here and is to stay.

        Raises if another job's is here, unless this one `may_replace` it.
        """
        if self._model.exists() and not _is_model(self._model):
            raise ValueError(f"{self._model} is not a fastctr model: move it, or choose another folder")
        if overwrite:
            return None
        if self._model.exists():
            with _advising():
                manifest = self.open(job)[1]
            changed = _difference(manifest["job"], job)
            if changed and not may_replace:
                raise ValueError(f"{self.path} holds a model that differs in {changed}: {_ADVICE}")
            return None if changed else manifest
        for path in self._derived:
            if path.exists():
                raise ValueError(f"{path} is in the way: {_ADVICE}")
        return None

    def resume(self, job: dict[str, Any], overwrite: bool, say: Callable[[str], None]) -> bool:
        """Whether this job's unfinished run is here to go on with.

        Without `overwrite`, raises if the checkpoints here are damaged or are another job's.
        """
        if not self._run.exists():
            return False
        if self._checkpoints() and not overwrite:
            with _advising():
                return self._resume(job, say)
        try:
            return self._resume(job, say)
        except DamagedError as error:
            say(f"starting afresh, since {error}")
        except _InTheWayError:
            pass
        return False

    def start(self, job: dict[str, Any], prepare: Callable[[Path], None]) -> None:
        """Begin a run, with the data that `prepare` writes, in the place of any unfinished one."""
        staged = self._staged()
        (staged / "data").mkdir()
        prepare(staged / "data")
        _write_sealed(staged / _JOB, {"job": job})
        sync(staged)
        self._discard(self._run)
        os.replace(staged, self._run)
        self._sweep()

    def publish(self, manifest: dict[str, Any], write: Callable[[Path], None]) -> None:
        """Put the model whose files `write` writes in the place of the earlier one."""
        staged = self._staged()
        write(staged)
        _write_sealed(staged / MANIFEST, manifest)
        sync(staged)
        self._discard(self._previous)
        if self._model.exists():
            os.replace(self._model, self._previous)
        for stale in filter(Path.is_file, self._derived):
            try:
                self._discard(stale)
            except OSError as error:
                _log.warning(f"{stale} belongs to the earlier model, and could not be removed: {error}")
        os.replace(staged, self._model)

    def end(self, job: dict[str, Any]) -> None:
        """Drop this job's checkpoints and data, which nothing may map any more."""
        with suppress(OSError, ValueError):
            if not _difference(self._read_run(job)["job"], job):
                self._discard(self._run)

    def _resume(self, job: dict[str, Any], say: Callable[[str], None]) -> bool:
        saved = self._read_run(job)
        free = {"[training] epochs": None}  # a run may be resumed with more epochs, or fewer
        if changed := _difference(saved["job"] | free, job | free):
            raise _InTheWayError(f"{self.path} holds an unfinished run that differs in {changed}: {_ADVICE}")
        if saved["format"] < FORMAT:
            say(f"starting afresh, since an earlier release began the unfinished run in {self.path}")
            return False
        check_files(self._run, saved["files"])
        for checkpoint in self._checkpoints():
            load_tree(checkpoint)
        write_json(self._run / _JOB, sealed(saved | {"job": job}))
        return True

    def _read_run(self, given: Collection[str]) -> dict[str, Any]:
        with blaming(self._run / _JOB):
            saved = read_json(self._run / _JOB)
            if "the model" in saved:  # format 1 saved the bare job
                return {"format": 1, "job": job_from_format_1(saved, given)}
            check_shape(saved, {"format": int, "fastctr": str})
        self._refuse_newer(saved)
        check_seal(saved, self._run / _JOB)
        return saved

    def _refuse_newer(self, saved: dict[str, Any]) -> None:
        if saved["format"] > FORMAT:
            raise _InTheWayError(
                f"{self.path} has format {saved['format']}, from fastctr {saved['fastctr']}, and this "
                f"release reads formats up to {FORMAT}: upgrade fastctr"
            )

    def _stamp(self) -> list[tuple[Path, int, int]]:
        """Differs after each rename by which a model comes or goes."""
        found = []
        for root in (self._model, self._previous):
            with suppress(OSError):
                status = (root / MANIFEST).stat()
                found.append((root, status.st_ino, status.st_mtime_ns))
        return found

    def _checkpoints(self) -> list[Path]:
        return sorted(self._run.glob("[!.]*.safetensors"))

    def _undo_half_a_swap(self) -> None:
        if self._previous.exists() and not self._model.exists():
            os.replace(self._previous, self._model)

    def _staged(self) -> Path:
        path = unused_name(self._work / "staged")
        path.mkdir()
        return path

    def _discard(self, path: Path) -> None:
        """By a rename, so that no half of it is ever found under its name. `_sweep` deletes it."""
        if path.exists():
            os.replace(path, unused_name(self._work / "discarded"))

    def _tidy(self) -> None:
        with suppress(OSError):
            self._undo_half_a_swap()
            self._discard(self._previous)
            if not self._checkpoints():
                self._discard(self._run)
        self._sweep()

    def _sweep(self) -> None:
        with suppress(OSError):
            for path in set(self._work.iterdir()) - {self._run, self._previous, self._lock}:
                remove(path)


class _InTheWayError(ValueError):
    """The folder holds another job's work, or a later release's."""


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error}. To train anew, {_ADVICE}") from None


def _is_model(root: Path) -> bool:
    """Whether fastctr wrote the folder, damaged or not. Other programs too have a model/model.json."""
    if (root / WEIGHTS).is_file() and any((root / name).is_file() for name in _TASK_FILES):
        return True
    try:
        check_shape(read_json(root / MANIFEST), {"fastctr": str})
    except ValueError:
        return False
    return True


def _write_sealed(path: Path, content: dict[str, Any]) -> None:
    header = {"format": FORMAT, "fastctr": __version__}
    write_json(path, sealed(header | content | {"files": checksums(path.parent)}))


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(key for key in old | new if old.get(key) != new.get(key))
