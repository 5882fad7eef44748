"""What `load` returns."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from .report import metrics_line
from .types import Metrics, Names, Recommendation, Source

if TYPE_CHECKING:
    from ...data import Encoder, Table


class WrongFamilyError(ValueError, AttributeError):
    """A CTR model was asked for what only a matching model has, or the reverse."""


class Trained(ABC):
    """A trained model with all that turns raw rows into its input. Several threads may use it at once.

    Attributes:
        model: the `torch.nn.Module`, in eval mode.
        results: what `train` returned for it.
    """

    model: Any
    results: dict[str, Any]
    _family: str

    def predict(self, data: Source, **reading: Any) -> np.ndarray:
        """A score for each row, in order: [rows], or for several labels, [rows, labels].

        `reading` holds keywords of `fastctr.data.read`.
        """
        return self._predict(self._read(data, reading))

    @abstractmethod
    def evaluate(
        self, data: Source, *, weight: str | None = None, group: str | None = None, **reading: Any
    ) -> Metrics:
        """The metrics on labelled rows. `weight` and `group` name other columns than those of training."""

    @property
    def encoder(self) -> "Encoder":
        """A CTR model's `fastctr.data.Encoder`."""
        raise self._lacks("encoder", "CTR")

    def inputs(self, data: Source, **reading: Any) -> dict[str, np.ndarray]:
        """For a CTR model: the rows, encoded, under the names that the model and its ONNX graph take."""
        raise self._lacks("inputs", "CTR")

    @property
    def users(self) -> list[str]:
        """For a matching model: the text of each user's id, as the training data wrote it."""
        raise self._lacks("users", "matching")

    @property
    def items(self) -> list[str]:
        """The same for its items."""
        raise self._lacks("items", "matching")

    def recommend(
        self,
        users: Names | None = None,
        k: int = 10,
        *,
        previous: Names | None = None,
        include_seen: bool = False,
    ) -> list[Recommendation]:
        """For a matching model: as `fastctr.training.recommend`."""
        raise self._lacks("recommend", "matching")

    def __repr__(self) -> str:
        parameters = list(self.model.parameters())
        size, device = sum(each.numel() for each in parameters), parameters[0].device
        lines = [f"{type(self.model).__name__}, a {self._family} model of {size:,} parameters, on {device}"]
        splits = [split for split in ("valid", "test") if split in self.results]
        lines += [f"{split}: {metrics_line(self.results[split])}" for split in splits]
        return "\n".join([*lines, self._describe()])

    def _lacks(self, name: str, family: str) -> WrongFamilyError:
        return WrongFamilyError(
            f"{type(self.model).__name__} is a {self._family} model: predict scores rows with it, and {name} "
            f"needs a {family} model"
        )

    def _users_in(self, table: "Table") -> list[str]:
        """The distinct users of some rows."""
        raise self._lacks("recommend", "matching")

    def _score_names(self) -> list[str]:
        """Of the columns in which `predict` writes the scores."""
        return ["score"]

    def _warm_up(self) -> None:  # noqa: B027
        """Do now what the first request would otherwise wait for."""

    def _serving(self) -> nn.Module:
        """What ONNX gets: it takes the tensors of `_example`, in order, and returns the scores."""
        return self.model

    @abstractmethod
    def _describe(self) -> str:
        """What the model reads."""

    @abstractmethod
    def _read(self, data: Source, reading: dict[str, Any]) -> "Table":
        """As the training data was read, unless `reading` says otherwise."""

    @abstractmethod
    def _predict(self, table: "Table") -> np.ndarray: ...

    @abstractmethod
    def _example(self, rows: int) -> dict[str, Tensor]:
        """Random valid inputs by name, each with `rows` rows, from torch's global generator."""
