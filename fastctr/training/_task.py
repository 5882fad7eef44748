"""What the loop, the folder and the commands need to know about a family of models."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from .. import models
from ..models.ctr._model import CTRModel
from ._config import Config, Training, suggestion

LARGE_TABLE = 100_000  # ids, from which updates are sparse by default
Source = Any  # what `fastctr.data.read` takes
Batch = Sequence[Any]  # tensors or None. The first is a tensor with a row for each sample.
Metrics = dict[str, float | None]  # None where a metric is undefined
Say = Callable[[str], None]


@dataclass(frozen=True)
class Job:
    """What `train` was asked for."""

    model: type
    config: Config
    data: Source
    valid: Source | None
    test: Source | None


class Fit(Protocol):
    def __call__(self, stage: str, build: Callable[[], nn.Module], **changes: Any) -> Any:
        """Train `build()` on this task for `pretrain_epochs`, with `changes` to [training]. Returns it.

        `stage` names its checkpoint and its progress lines.
        """


class Task(ABC):
    """The data and the loss of one run.

    `prepare` runs once, in one process. Every rank, and every resumed run, then builds a Task on its files.

    Attributes:
        monitors: validation metrics. The first that is defined picks the best epoch, unless the config names
            one. Higher is better, except for those in `losses`.
        splits: which of "valid" and "test" have rows.
        num_samples: in an epoch, over all ranks.
        loss_unit: what `loss` is multiplied by to be reported.
    """

    losses: ClassVar[tuple[str, ...]] = ("log_loss", "rmse")
    monitors: Sequence[str]
    splits: Sequence[str]
    num_samples: int
    loss_unit = 1.0

    @classmethod
    def base_config(cls, model: type) -> dict[str, Any]:
        """The tables of defaults that this model has in place of the common ones."""
        return {}

    @classmethod
    @abstractmethod
    def check(cls, job: Job) -> None:
        """Raise a ValueError for settings that do not suit this task. No data has been read yet."""

    @classmethod
    @abstractmethod
    def prepare(cls, job: Job, folder: Path, say: Say) -> None:
        """Read, split and encode the data into the empty `folder`, which is renamed afterwards."""

    def __init__(self, job: Job, folder: Path, device: torch.device) -> None:
        self.job, self.folder, self.device = job, folder, device

    def settings(self) -> Training:
        """[training], with what the model's recipe chooses for these data."""
        return self.job.config.training

    def constant(self) -> dict[str, Tensor]:
        """The weights that give all rows one score. A task has them if its metrics have a "baseline_"."""
        raise NotImplementedError

    def plots(self, model: Any) -> dict[str, Any]:
        """Further keys of the results, for curves.png."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Let go of the folder's files, so that they can be deleted."""

    @abstractmethod
    def build(self) -> nn.Module:
        """A new model, on the CPU. torch's global generator is seeded."""

    def pretrain(self, fit: Fit) -> Callable[[Any], None]:
        """Train what the model starts from, and return the function that starts a new model from it."""
        raise ValueError(f"[training] pretrain_epochs: {self.job.model.__name__} has no pre-training")

    @abstractmethod
    def batches(self, batch_size: int, seed: int | None, rank: int, world_size: int) -> Iterator[Batch]:
        """An epoch: this rank's share, even if empty, of each of ceil(num_samples / batch_size) batches.

        Only the last batch may be short. The batches depend on `seed` alone, not on a global generator or on
        the number of ranks. None keeps the order. The loop moves the tensors to the device.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The mean over the batch. It must reach every parameter, even from an empty batch."""

    def after_step(self, model: Any) -> None:  # noqa: B027
        """Runs after each step of the optimiser, while the gradients are still there."""

    @abstractmethod
    def evaluate(self, model: Any, split: str) -> Metrics:
        """On "valid" or "test". The model is in eval mode and on the device, and gradients are off."""

    def score(self, model: Any, batch: Batch) -> Tensor:
        """For the online pass: each sample's raw score and label, [B,2]."""
        raise NotImplementedError

    def measure(self, scored: Tensor) -> Metrics:
        """For the online pass: the metrics of rows from `score`."""
        raise NotImplementedError

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write what `restore` needs, other than the config and the weights. No pickle."""

    @classmethod
    @abstractmethod
    def restore(cls, model: type, config: Config, folder: Path) -> "Trained":
        """From what `save` wrote. The caller loads the weights into `.model` and moves it to its device."""


class Trained(ABC):
    """A trained model with all that turns raw rows into its input. `load` returns one.

    Attributes:
        model: the `torch.nn.Module`, in eval mode.
    """

    model: Any

    @abstractmethod
    def evaluate(self, data: Source, **reading: Any) -> Metrics:
        """The metrics on a labelled file or DataFrame. `reading` holds keywords of `fastctr.data.read`."""

    @abstractmethod
    def predict(self, data: Source, **reading: Any) -> np.ndarray:
        """A score for each row, in order. `reading` holds keywords of `fastctr.data.read`."""

    def _serving(self) -> nn.Module:
        """What ONNX gets: it takes the tensors of `_example`, in order, and returns the scores."""
        return self.model

    @abstractmethod
    def _example(self, rows: int) -> dict[str, Tensor]:
        """Random valid inputs by name, each with `rows` rows, from torch's global generator."""


def model_class(name: str) -> type:
    """The class of that name, in any letter case."""
    classes = {known.lower(): getattr(models, known) for known in models.__all__}
    if not isinstance(name, str) or name.lower() not in classes:
        raise ValueError(f"there is no model {name!r}: {suggestion(str(name).lower(), classes)}")
    return classes[name.lower()]


def task_class(model: type) -> type[Task]:
    """Imported late, since the tasks need the `train` extra."""
    module, name = ("._ctr", "CTRTask") if issubclass(model, CTRModel) else ("._matching", "MatchingTask")
    return getattr(importlib.import_module(module, __package__), name)
