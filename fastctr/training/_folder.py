"""The model folder, and how a run takes it over without ever leaving it short of a whole model.

DIR/model/            model.json, weights.safetensors and the task's files. It appears by one rename.
DIR/metrics.json      with curves.png, drawn from model.json
DIR/.unfinished/      only while a run is under way, or was cut short
    run/              job.json, the encoded data/, and a checkpoint for each stage
    previous/         the earlier model, between the two renames that replace it
"""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ._files import read_json, sync, write_json

FORMAT = 1
MANIFEST, WEIGHTS = "model.json", "weights.safetensors"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.metrics, self.curves = self.path / "metrics.json", self.path / "curves.png"
        self.onnx = self.path / "model.onnx"
        self._model, self._work = self.path / "model", self.path / ".unfinished"
        self._run, self._previous = self._work / "run", self._work / "previous"
        self.data = self._run / "data"

    def checkpoint(self, stage: str) -> Path:
        return self._run / f"{stage}.safetensors"

    def open(self) -> tuple[Path, dict[str, Any]]:
        """Where the model's files are, and its manifest."""
        root = next((path for path in (self._model, self._previous) if (path / MANIFEST).is_file()), None)
        if root is None:
            if self._run.exists():
                raise ValueError(
                    f"the run in {self.path} has not finished: the same train command resumes it"
                )
            raise FileNotFoundError(f"{self.path} holds no model: there is no {self._model / MANIFEST}")
        manifest = read_json(root / MANIFEST)
        if not isinstance(manifest, dict) or "fastctr" not in manifest:
            raise ValueError(f"{root / MANIFEST} was not written by fastctr")
        if manifest.get("format") != FORMAT:
            raise ValueError(
                f"{self.path} has format {manifest.get('format')}, from fastctr {manifest['fastctr']}, and "
                f"this release reads format {FORMAT}: upgrade fastctr"
            )
        return root, manifest

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out. At the end, the work is cleared away unless there is a run to resume."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file: name a folder for the model")
        new = not self.path.exists()
        self._work.mkdir(parents=True, exist_ok=True)
        with open(self._work / "lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is training into {self.path}") from None
            try:
                self._undo_half_a_swap()
                yield
            finally:
                self._undo_half_a_swap()
                if not self._resumable():
                    shutil.rmtree(self._work)
                if new:
                    with suppress(OSError):
                        self.path.rmdir()

    def finished(self, job: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
        """The manifest, if this job's model is here and is to stay. Raises if another's is in the way."""
        advice = "choose another folder, or pass --overwrite (in Python, overwrite=True)"
        if self._model.exists():
            if not (self._model / MANIFEST).is_file():
                raise ValueError(f"{self._model} is not a fastctr model: move it, or choose another folder")
            manifest = self.open()[1]
            if not overwrite and manifest["job"] == job:
                return manifest
            if not overwrite:
                changed = _difference(manifest["job"], job)
                raise ValueError(f"{self.path} holds a model that differs in {changed}: {advice}")
        for path in (self.metrics, self.curves, self.onnx):
            if path.exists() and not overwrite:
                raise ValueError(f"{path} is in the way: {advice}")
        if self._resumable() and not overwrite and (changed := self._changed(job)):
            raise ValueError(f"{self.path} holds an unfinished run that differs in {changed}: {advice}")
        return None

    def start(self, job: dict[str, Any], prepare: Callable[[Path], None]) -> None:
        """Keep this job's unfinished run, or else begin one, with the data that `prepare` writes."""
        if self._run.exists() and not self._changed(job):
            write_json(self._run / "job.json", job)
            return
        staged = self._emptied("staged")
        (staged / "data").mkdir()
        prepare(staged / "data")
        write_json(staged / "job.json", job)
        sync(staged)
        self._discard(self._run)
        os.replace(staged, self._run)

    def publish(self, write: Callable[[Path], None]) -> None:
        """Put the model that `write` writes in the place of the earlier one."""
        staged = self._emptied("staged")
        write(staged)
        sync(staged)
        self._discard(self._previous)
        if self._model.exists():
            os.replace(self._model, self._previous)
        for stale in (self.metrics, self.curves, self.onnx):
            stale.unlink(missing_ok=True)
        os.replace(staged, self._model)

    def end(self, job: dict[str, Any]) -> None:
        """Drop this job's checkpoints and data."""
        if self._run.exists() and read_json(self._run / "job.json") == job:
            self._discard(self._run)

    def _resumable(self) -> bool:
        return any(self._run.glob("[!.]*.safetensors"))

    def _changed(self, job: dict[str, Any]) -> str:
        """What keeps `job` from resuming the unfinished run. It may ask for more epochs, or fewer."""
        free = {"[training] epochs": None}
        return _difference(read_json(self._run / "job.json") | free, job | free)

    def _undo_half_a_swap(self) -> None:
        if self._previous.exists() and not self._model.exists():
            os.replace(self._previous, self._model)

    def _emptied(self, name: str) -> Path:
        path = self._work / name
        if path.exists():
            shutil.rmtree(path)
        path.mkdir()
        return path

    def _discard(self, path: Path) -> None:
        """By a rename, so that no half of it is ever found under its name."""
        if path.exists():
            os.replace(path, self._emptied("discarded"))
            shutil.rmtree(self._work / "discarded")


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    return ", ".join(key for key in old | new if old.get(key) != new.get(key))
