"""One training run of the benchmark, and the record of its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastctr.training import train

Record = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """
    Args:
        name: its key in the results, with slashes between its parts, such as "frappe/DeepFM"
        files: `train`'s `data`, `valid` and `test`, as paths inside the data folder
        options: the other arguments of `train`, as plain values
        published: test metrics from elsewhere, by the names that `train` gives them
        targets: the least that each of these test metrics must reach
    """

    name: str
    files: Mapping[str, str]
    options: Mapping[str, Any]
    published: Mapping[str, float] = field(default_factory=dict)
    targets: Mapping[str, float] = field(default_factory=dict)

    def paths(self, folder: Path) -> dict[str, Any]:
        return {argument: folder / path for argument, path in self.files.items()}

    def run(self, folder: Path) -> Record:
        with TemporaryDirectory() as out:
            metrics = train(**self.paths(folder), out=Path(out) / "model", **self.options)
        history = metrics.pop("history")
        metrics.pop("calibration_curve", None)
        return {
            "files": dict(self.files),
            "options": dict(self.options),
            "published": dict(self.published),
            "targets": dict(self.targets),
            "metrics": metrics | {"epochs": len(history)},
        }


def misses(record: Record) -> list[str]:
    """The test metrics that are under their targets, or undefined."""
    test = record["metrics"]["test"]
    return [name for name, least in record["targets"].items() if test[name] is None or test[name] < least]
