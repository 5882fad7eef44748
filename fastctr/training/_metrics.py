"""The metrics of a CTR model. One that the data leave undefined is None."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from ._task import Metrics


def click_metrics(logits: Tensor, labels: Tensor, base_rate: float | None = None) -> Metrics:
    """AUC and log loss come from the logits, which stay apart where a sigmoid saturates.

    The baseline predicts `base_rate`, or else the labels' own mean.
    """
    from sklearn.metrics import roc_auc_score

    logits, labels = logits.double(), labels.double()
    rate = labels.mean()
    constant = rate if base_rate is None else rate.new_tensor(base_rate)
    return {
        "auc": float(roc_auc_score(labels.bool().numpy(), logits.numpy())) if _varies(labels) else None,
        "log_loss": _finite(functional.binary_cross_entropy_with_logits(logits, labels)),
        "baseline_log_loss": _finite(-rate.xlogy(constant) - (1 - rate).xlogy(1 - constant)),
        "calibration": _finite(logits.sigmoid().mean() / rate),
        **_fit_metrics(logits.sigmoid(), labels),
    }


def regression_metrics(scores: Tensor, labels: Tensor, mean: float | None = None) -> Metrics:
    errors = labels.double() - (labels.double().mean() if mean is None else mean)
    return _fit_metrics(scores, labels) | {"baseline_rmse": _finite(errors.square().mean().sqrt())}


def calibration_curve(scores: Tensor, labels: Tensor) -> list[dict[str, float]]:
    """The mean score and the mean label of each tenth of the rows, by score."""
    tenths = scores.argsort(stable=True).tensor_split(min(10, len(scores)))
    return [
        {"score": float(scores[rows].mean()), "label": float(labels[rows].double().mean())} for rows in tenths
    ]


def _finite(value: Tensor) -> float | None:
    return float(value) if value.isfinite() else None


def _fit_metrics(scores: Tensor, labels: Tensor) -> Metrics:
    scores, labels = scores.double(), labels.double()
    defined = _varies(scores) and _varies(labels)
    with np.errstate(all="ignore"):  # a variance can still underflow
        pearson = float(np.corrcoef(scores.numpy(), labels.numpy())[0, 1]) if defined else np.nan
    return {
        "pearson": pearson if np.isfinite(pearson) else None,
        "rmse": _finite(functional.mse_loss(scores, labels).sqrt()),
    }


def _varies(values: Tensor) -> bool:
    return len(values) > 1 and bool(values.min() < values.max())
