"""From a CTR model's output to scores and metrics."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..data import Encoded
from ._metrics import click_metrics, regression_metrics
from ._runtime import moved
from ._task import Batch, Metrics

_SCORING_BATCH = 4096


@dataclass(frozen=True)
class Target:
    """What the model's output stands for: a click's logit, or a label less `shift` and over `scale`.

    Attributes:
        mean: of the training labels, which is what a constant model predicts. Format 1 does not have it.
    """

    regression: bool
    mean: float | None = None
    shift: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, labels: np.ndarray, regression: bool) -> "Target":
        mean = float(labels.mean(dtype=np.float64))
        if not regression:
            return cls(False, mean)
        return cls(True, mean, mean, float(labels.astype(np.float64).std()) or 1.0)

    def constant_output(self) -> float:
        assert self.mean is not None
        return 0.0 if self.regression else math.log(self.mean / (1 - self.mean))

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.regression:
            return functional.mse_loss(outputs, (labels - self.shift) / self.scale)
        return functional.binary_cross_entropy_with_logits(outputs, labels)

    def scores(self, outputs: Tensor) -> Tensor:
        # onnxruntime's Sigmoid is an approximation, whose error is as large as a small score.
        if torch.onnx.is_in_onnx_export() and not self.regression:
            return 1 / (1 + torch.exp(-outputs))
        return outputs * self.scale + self.shift if self.regression else outputs.sigmoid()

    def metrics(self, outputs: Tensor, labels: Tensor) -> Metrics:
        if self.regression:
            return regression_metrics(self.scores(outputs.double()), labels, self.mean)
        return click_metrics(outputs, labels, self.mean)


def outputs_of(model: Any, batch: Batch) -> Tensor:
    """The FM that pre-trains a model has no use for its dense columns."""
    return model(batch[0], batch[1], batch[2] if model.num_dense else None).float()


@torch.no_grad()
def all_outputs(model: Any, parts: Iterable[Encoded]) -> tuple[Tensor, Tensor]:
    """And the labels, if the rows have them."""
    device = next(model.parameters()).device
    found, labels = [torch.zeros(0, device=device)], [torch.zeros(0)]
    for part in parts:
        # In one tensor, since small ones kept between the model's large ones would fragment the heap.
        found.append(torch.empty(len(part), device=device))
        for batch, place in zip(part.batches(_SCORING_BATCH), found[-1].split(_SCORING_BATCH), strict=False):
            place.copy_(outputs_of(model, moved(batch[:3], device)))
        labels += [] if part.labels is None else [torch.tensor(part.labels)]
    outputs = torch.cat(found).cpu()
    if len(bad := outputs.isfinite().logical_not().nonzero()):
        raise FloatingPointError(
            f"the model's score is not finite for {len(bad):,} of {len(outputs):,} rows, first for row "
            f"{int(bad[0]) + 1}: its weights have diverged, or a value is too large"
        )
    return outputs, torch.cat(labels)


def unknown_values(unknown: Mapping[str, int]) -> str:
    """How many values got the unknown id, by column, or "" if none did."""
    counts = (+Counter(unknown)).most_common()
    parts = [f"{count:,} in {column}" for column, count in counts]
    if len(parts) > 6:
        parts[5:] = [f"{sum(count for _, count in counts[5:]):,} in {len(counts) - 5} other columns"]
    return f"unknown values: {', '.join(parts)}" if parts else ""
