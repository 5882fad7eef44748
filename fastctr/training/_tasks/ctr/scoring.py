"""From a CTR model's output to scores and metrics."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....data import Encoded, Encoder
from ....models._model import evaluating
from ....models.blocks import Criterion, CTRModel
from ..._engine.runtime import moved
from ..._engine.types import Metrics
from .metrics import click_metrics, regression_metrics, sigmoid
from .truth import Truth

_SCORING_BATCH = 4096
_SMALLEST_RATE = 1e-9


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

    def wanted_outputs(self, labels: np.ndarray) -> np.ndarray:
        """The labels as the loss takes them. They are centred before they lose digits to float32."""
        return ((labels - self.shift) / self.scale).astype(np.float32)

    def scores(self, outputs: np.ndarray) -> np.ndarray:
        outputs = outputs.astype(np.float64)
        return outputs * self.scale + self.shift if self.regression else sigmoid(outputs)

    def metrics(self, outputs: np.ndarray, truth: Truth) -> Metrics:
        if self.regression:
            return regression_metrics(self.scores(outputs), truth, self.mean)
        return click_metrics(outputs, truth, self.mean)


def outputs_of(model: Any, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
    outputs = model(ids, values, _dense_for(model, dense))
    rows = len(ids)
    if isinstance(outputs, Tensor) and outputs.shape == (rows,):
        return outputs.float()
    # A head's column, or one that was squeezed to nothing.
    if isinstance(outputs, Tensor) and outputs.shape in ((rows, 1), ()) and outputs.numel() == rows:
        return outputs.reshape(rows).float()
    raise ValueError(
        f"{type(model).__name__} must give a logit for each row, [{rows}], got {_shown(outputs)}"
    )


def loss_of(
    model: Any, criterion: Criterion, ids: Tensor, values: Tensor | None, dense: Tensor | None
) -> Tensor:
    """A plain module that defines no loss has that of a CTR model."""
    loss_with = getattr(type(model), "loss_with", CTRModel.loss_with)
    loss = loss_with(model, criterion, ids, values, _dense_for(model, dense))
    if not isinstance(loss, Tensor) or loss.dim():
        raise ValueError(
            f"{type(model).__name__}.loss_with must give one number for the batch, as criterion(logits) and "
            f"criterion.mean(losses) do, got {_shown(loss)}"
        )
    return loss


def _dense_for(model: Any, dense: Tensor | None) -> Tensor | None:
    """The FM that pre-trains a model has no use for its dense columns."""
    return None if getattr(model, "num_dense", None) == 0 else dense


def _shown(result: object) -> object:
    return list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"


@torch.no_grad()
def same_outputs(one: nn.Module, other: nn.Module, inputs: Mapping[str, Tensor]) -> bool:
    """In eval mode."""
    arguments = inputs["ids"], inputs.get("values"), inputs.get("dense")
    with evaluating(one), evaluating(other):
        found, expected = outputs_of(one, *arguments), outputs_of(other, *arguments)
    return torch.allclose(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@torch.no_grad()
def all_outputs(model: Any, parts: Iterable[Encoded]) -> np.ndarray:
    device, found = next(model.parameters()).device, [np.zeros(0, np.float32)]
    for part in parts:
        # In one tensor, since small ones kept between the model's large ones would fragment the heap.
        outputs = torch.empty(len(part), device=device)
        for batch, place in zip(part.batches(_SCORING_BATCH), outputs.split(_SCORING_BATCH), strict=False):
            inputs = (each if each is None else moved(each, device) for each in batch[:3])
            place.copy_(outputs_of(model, *inputs))  # type: ignore[arg-type]
        found.append(outputs.cpu().numpy())
    return checked_finite(np.concatenate(found))


def checked_finite(outputs: np.ndarray) -> np.ndarray:
    if not np.isfinite(outputs).all():
        bad = np.flatnonzero(~np.isfinite(outputs))
        raise FloatingPointError(
            f"the model's score is not finite for {len(bad):,} of {len(outputs):,} rows, first for row "
            f"{bad[0] + 1}: its weights have diverged, or a value is too large"
        )
    return outputs


def random_inputs(encoder: Encoder, rows: int) -> dict[str, Tensor]:
    """Valid ones by name, from torch's global generator."""
    ids = torch.cat([torch.randint(field.size, (rows, field.slots)) for field in encoder.fields], 1)
    inputs = {
        name: ids if name == "ids" else torch.rand(rows, width) for name, width in encoder._widths.items()
    }
    first = 0
    for field in encoder.fields:
        if field.sequence_of is not None:  # histories of any length, from none
            padding = torch.arange(field.slots) >= torch.randint(field.slots + 1, (rows, 1))
            inputs["values"][:, first : first + field.slots].masked_fill_(padding, 0)
        first += field.slots
    return inputs


def unknown_values(unknown: Mapping[str, int]) -> str:
    """How many values got the unknown id, by column, or "" if none did."""
    counts = (+Counter(unknown)).most_common()
    parts = [f"{count:,} in {column}" for column, count in counts]
    if len(parts) > 6:
        parts[5:] = [f"{sum(count for _, count in counts[5:]):,} in {len(counts) - 5} other columns"]
    return f"unknown values: {', '.join(parts)}" if parts else ""
