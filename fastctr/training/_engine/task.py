"""What the loop and the commands need to know about a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor, nn

from .config import Config, Training
from .trained import Trained
from .types import Metrics, Say, Source

LARGE_TABLE = 100_000  # ids, from which updates are sparse by default
_Samples = TypeVar("_Samples", bound="Samples")


@dataclass(frozen=True)
class Samples:
    """A batch. A task names its parts in a subclass: each is None, or a tensor with a row for each sample."""

    def __len__(self) -> int:
        return next(len(part) for part in vars(self).values() if part is not None)

    def map(self: _Samples, change: Callable[[Tensor], Tensor]) -> _Samples:
        return type(self)(
            **{name: part if part is None else change(part) for name, part in vars(self).items()}
        )


@dataclass(frozen=True)
class Saved:
    """A model's files in `root`, which have been checked, and its manifest. `folder` is for messages."""

    folder: Path
    root: Path
    manifest: dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What `train` was asked for. `earlier` is the model of a warm start."""

    model: type
    config: Config
    data: Source
    valid: Source | None = None
    test: Source | None = None
    earlier: Saved | None = None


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
        starts_trained: whether `build` gives a trained model, which then counts as epoch 0.
    """

    losses: ClassVar[tuple[str, ...]] = ("log_loss", "rmse")
    monitors: Sequence[str]
    splits: Sequence[str]
    num_samples: int
    loss_unit = 1.0
    starts_trained = False

    @classmethod
    @abstractmethod
    def base_config(cls, model: type, earlier: Saved | None) -> dict[str, Any]:
        """The tables of defaults that this model, or a warm start, has in place of the common ones."""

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

    def constant(self) -> dict[str, Tensor] | None:
        """The weights that give all rows the score of the "baseline_" metrics, if the model has such."""
        return None

    def release(self) -> None:  # noqa: B027
        """Let go of the folder's files, so that they can be deleted."""

    @abstractmethod
    def build(self) -> nn.Module:
        """The model that training starts from, on the CPU. torch's global generator is seeded."""

    @abstractmethod
    def pretrain(self, fit: Fit) -> Callable[[Any], None]:
        """Train what the model starts from, and return the function that starts a new model from it."""

    @abstractmethod
    def batches(self, batch_size: int, seed: int | None, rank: int, world_size: int) -> Iterator[Samples]:
        """An epoch: this rank's share, even if empty, of each of ceil(num_samples / batch_size) batches.

        Only the last batch may be short. The batches depend on `seed` alone, not on a global generator or on
        the number of ranks. None keeps the order. The loop moves the tensors to the device.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor:
        """The mean over one of `batches`. It must reach the parameters, even from an empty batch."""

    def after_step(self, model: Any) -> None:  # noqa: B027
        """Runs after each step of the optimiser, while the gradients are still there."""

    @abstractmethod
    def evaluate(self, model: Any, split: str) -> Metrics:
        """On "valid" or "test". The model is in eval mode and on the device, and gradients are off."""

    def results(self, model: Any) -> dict[str, Any]:
        """Of the model that is kept, called as `evaluate` is: each split's metrics, and any curve."""
        return {split: self.evaluate(model, split) for split in self.splits}

    def score(self, model: Any, batch: Any) -> Tensor:
        """For the online pass: a row for each sample, of what `measure` needs."""
        raise NotImplementedError

    def measure(self, scored: Tensor) -> Metrics:
        """For the online pass: the metrics of rows from `score`."""
        raise NotImplementedError

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write what `restore` needs, other than the config and the weights. No pickle."""

    @classmethod
    @abstractmethod
    def restore(cls, model: type, config: Config, folder: Path) -> Trained:
        """From what `save` wrote. The caller loads the weights into `.model` and moves it to its device."""
