"""A CTR model's own files in its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....data import Encoder
from ..._store.damage import blaming
from ..._store.files import read_json, write_json
from ..._store.migrations import upgraded_ctr
from .target import Targets

_SETTINGS, _ENCODER = "ctr.json", "encoder"


@dataclass(frozen=True)
class Blueprint:
    """All of a model but its class and its weights. `weight` and `group` are the names of columns."""

    options: dict[str, Any]
    encoder: Encoder
    targets: Targets
    weight: str | None
    group: str | None

    @classmethod
    def load(cls, folder: Path, regression: bool) -> "Blueprint":
        with blaming(folder):
            saved = upgraded_ctr(read_json(folder / _SETTINGS), regression)
            encoder = Encoder.load(folder / _ENCODER)
            targets = Targets.restore(encoder.labels, saved["target"])
            return cls(saved["options"], encoder, targets, saved["weight"], saved["group"])

    def save(self, folder: Path) -> None:
        self.encoder.save(folder / _ENCODER)
        columns = {"weight": self.weight, "group": self.group}
        write_json(folder / _SETTINGS, {"options": self.options, "target": self.targets.saved(), **columns})


def saved_options(folder: Path) -> dict[str, Any]:
    """Without the cost of the vocabularies."""
    return read_json(folder / _SETTINGS)["options"]
