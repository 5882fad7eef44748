"""What a model's outputs stand for, and how they are judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._engine.types import Metrics
from .metrics import calibration_curve, click_metrics, regression_metrics, sigmoid
from .truth import Truth

_SMALLEST_RATE = 1e-9


@dataclass(frozen=True)
class Target:
    """One output: a click's logit, or a label less `shift` and over `scale`.

    Attributes:
        mean: of the training labels, which is what a constant model predicts. Format 1 does not have it.
    """

    regression: bool
    mean: float | None = None
    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, truth: Truth, regression: bool) -> "Target":
        mean = truth.mean_label()
        if not regression:
            return cls(False, min(max(mean, _SMALLEST_RATE), 1 - _SMALLEST_RATE))
        deviation = math.sqrt(np.average((truth.labels - mean) ** 2, weights=truth.weights))
        return cls(True, mean, mean, deviation or 1.0)

    def constant_output(self) -> float:
        assert self.mean is not None
        return (
            (self.mean - self.shift) / self.scale
            if self.regression
            else math.log(self.mean / (1 - self.mean))
        )

    def constant_loss(self) -> float:
        """On the training rows: the log loss, or a regression's RMSE."""
        assert self.mean is not None
        if self.regression:
            return self.scale
        return -self.mean * math.log(self.mean) - (1 - self.mean) * math.log(1 - self.mean)


class Targets:
    """A `Target` for each label. Arrays are [rows] for one label, and [rows, labels] for several.

    Likewise, a result is one label's own, or a dict of those by the labels' names.
    """

    def __init__(self, names: Sequence[str], each: Sequence[Target]) -> None:
        self.names, self.each, self.regression = list(names), list(each), each[0].regression
        self.shifts, self.scales = np.array([t.shift for t in each]), np.array([t.scale for t in each])

    @classmethod
    def of(cls, names: Sequence[str], truth: Truth, regression: bool) -> "Targets":
        return cls(names, [Target.of(own, regression) for own in truth.for_each_label()])

    @classmethod
    def restore(cls, names: Sequence[str], saved: Any) -> "Targets":
        return cls(names, [Target(**own) for own in (saved if isinstance(saved, list) else [saved])])

    def saved(self) -> Any:
        return vars(self.each[0]) if len(self) == 1 else [vars(target) for target in self.each]

    def __len__(self) -> int:
        return len(self.each)

    def with_means_of(self, later: "Targets") -> "Targets":
        pairs = zip(self.each, later.each, strict=True)
        return Targets(self.names, [replace(ours, mean=theirs.mean) for ours, theirs in pairs])

    def constant_outputs(self) -> list[float]:
        return [target.constant_output() for target in self.each]

    def constant_loss(self) -> float:
        """The mean over the labels."""
        return sum(target.constant_loss() for target in self.each) / len(self)

    def loss_unit(self) -> float:
        """Turns the sum of the labels' losses into their mean, and a squared error into the labels' unit."""
        return float(self.scales.mean()) ** 2 / len(self)

    def wanted_outputs(self, labels: np.ndarray) -> np.ndarray:
        """The labels as the loss takes them. They are centred before they lose digits to float32."""
        return ((labels - self.shifts) / self.scales).astype(np.float32)

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        outputs = outputs.astype(np.float64)
        return outputs * self.scales + self.shifts if self.regression else sigmoid(outputs)

    def metrics(self, outputs: np.ndarray, truth: Truth) -> Metrics:
        measure = regression_metrics if self.regression else click_metrics
        columns = self._columns(self.scores(outputs) if self.regression else outputs)
        parts = zip(columns, truth.for_each_label(), self.each, strict=True)
        return self._named([measure(column, own, target.mean) for column, own, target in parts])

    def calibration_curve(self, outputs: np.ndarray, truth: Truth) -> Any:
        parts = zip(self._columns(self.scores(outputs)), truth.for_each_label(), strict=True)
        return self._named([calibration_curve(scores, own) for scores, own in parts])

    def _columns(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, len(self)).T

    def _named(self, results: list[Any]) -> Any:
        return results[0] if len(self) == 1 else dict(zip(self.names, results, strict=True))
