"""From a CTR model's output to scores and metrics."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....data import Encoded, Encoder
from ....models._model import evaluating
from ....models.blocks import Criterion, CTRModel
from ..._engine.runtime import moved
from .truth import label_shape

_SCORING_BATCH = 4096


def outputs_of(model: Any, labels: int, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
    """[rows], or for several labels, [rows, labels]."""
    outputs = model(ids, values, _dense_for(model, dense))
    shape = label_shape(len(ids), labels)
    if isinstance(outputs, Tensor) and outputs.shape == shape:
        return outputs.float()
    # A head's column, or one that was squeezed to nothing.
    if isinstance(outputs, Tensor) and list(outputs.shape) in (
        [len(ids), labels],
        [n for n in shape if n != 1],
    ):
        return outputs.reshape(shape).float()
    each = "row" if labels == 1 else "row and label"
    raise ValueError(
        f"{type(model).__name__} must give a logit for each {each}, {list(shape)}, got {_shown(outputs)}"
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
def same_outputs(one: nn.Module, other: nn.Module, encoder: Encoder) -> bool:
    """On random rows, in eval mode."""
    inputs = random_inputs(encoder, 256)
    arguments = len(encoder.labels), inputs["ids"], inputs.get("values"), inputs.get("dense")
    with evaluating(one), evaluating(other):
        found, expected = outputs_of(one, *arguments), outputs_of(other, *arguments)
    return torch.allclose(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@torch.no_grad()
def all_outputs(model: Any, labels: int, parts: Iterable[Encoded]) -> np.ndarray:
    device, found = next(model.parameters()).device, [np.zeros(label_shape(0, labels), np.float32)]
    for part in parts:
        # In one tensor, since small ones kept between the model's large ones would fragment the heap.
        outputs = torch.empty(label_shape(len(part), labels), device=device)
        for batch, place in zip(part.batches(_SCORING_BATCH), outputs.split(_SCORING_BATCH), strict=False):
            inputs = (each if each is None else moved(each, device) for each in batch[:3])
            place.copy_(outputs_of(model, labels, *inputs))  # type: ignore[arg-type]
        found.append(outputs.cpu().numpy())
    return checked_finite(np.concatenate(found))


def checked_finite(outputs: np.ndarray) -> np.ndarray:
    if not np.isfinite(outputs).all():
        bad = np.unique(np.nonzero(~np.isfinite(outputs))[0])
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
