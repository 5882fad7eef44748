"""What one batch's logits are judged by in training."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Criterion:
    """The loss of a batch: the weighted mean over its rows, summed over the labels.

    Args:
        targets: [B], or [B,labels]. Each is 0 or 1, or a regression's standardised label.
        weights: [B], with a mean of 1 over the training rows. With None, each row counts once.
        regression: the loss is the squared error, and not the log loss
        negative_rate: the share of the negatives that these rows kept. Dropping the others raised the rows'
            odds by a known factor, so the model need not learn that. It needs one label: with several, give
            the negatives that much more weight.
    """

    targets: Tensor
    weights: Tensor | None = None
    regression: bool = False
    negative_rate: float = 1.0

    def __post_init__(self) -> None:
        if self.negative_rate != 1 and (self.regression or self.targets.dim() != 1):
            raise ValueError("Criterion: negative_rate needs one label of 0 or 1 for each row")
        if self.weights is not None and self.weights.shape != self.targets.shape[:1]:
            wanted, given = list(self.targets.shape[:1]), list(self.weights.shape)
            raise ValueError(f"Criterion: weights must be {wanted}, got {given}")

    def __call__(self, logits: Tensor, *, teacher: Tensor | None = None) -> Tensor:
        """Against the labels, or else against what the logits `teacher` predict, which get no gradient."""
        logits, targets = self._as_sampled(logits), self.targets
        if teacher is not None:
            targets = self._as_sampled(teacher.detach())
            targets = targets if self.regression else targets.sigmoid()
        if self.regression:
            return self.mean(functional.mse_loss(logits, targets, reduction="none"))
        if targets.dim() == 1:  # in one call, which a small model's step notices
            return functional.binary_cross_entropy_with_logits(logits, targets, self.weights)
        return self.mean(functional.binary_cross_entropy_with_logits(logits, targets, reduction="none"))

    def mean(self, losses: Tensor) -> Tensor:
        """The weighted mean of a loss for each row, [B], or of the sum of several, [B,N]."""
        if losses.dim() not in (1, 2) or losses.shape[0] != self.targets.shape[0]:
            rows = self.targets.shape[0]
            raise ValueError(f"Criterion: losses must be [{rows}] or [{rows}, N], got {list(losses.shape)}")
        losses = losses if losses.dim() == 1 else losses.sum(1)
        return (losses if self.weights is None else losses * self.weights).mean()

    def _as_sampled(self, logits: Tensor) -> Tensor:
        """In the shape and the precision of the targets, and at the odds of these rows."""
        shape = self.targets.shape
        if logits.shape != shape:
            # A head's column, or one that was squeezed to nothing.
            if logits.squeeze().shape != self.targets.squeeze().shape:
                raise ValueError(f"Criterion: logits must be {list(shape)}, got {list(logits.shape)}")
            logits = logits.reshape(shape)
        logits = logits.to(torch.promote_types(self.targets.dtype, torch.float32))
        return logits if self.negative_rate == 1 else logits - math.log(self.negative_rate)
