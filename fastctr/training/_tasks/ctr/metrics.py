"""The metrics of a CTR model. One that the data leave undefined is None."""

import numpy as np

from ....data._roles import NO_GROUP
from ..._engine.types import Metrics
from .truth import Truth


@np.errstate(all="ignore")
def click_metrics(logits: np.ndarray, truth: Truth, base_rate: float | None = None) -> Metrics:
    """AUC and log loss come from the logits, which stay apart where a sigmoid saturates.

    The baseline predicts `base_rate`, or else the labels' own mean.
    """
    logits, labels, weights, groups = _counted(logits, truth)
    scores, rate = sigmoid(logits), _mean(labels, weights)
    constant = rate if base_rate is None else np.float64(base_rate)
    metrics = {"auc": _auc_within(np.zeros(len(labels), np.int8), logits, labels, weights)}
    if groups is not None:
        grouped = groups != NO_GROUP
        metrics["gauc"] = _auc_within(*(each[grouped] for each in (groups, logits, labels, weights)))
    metrics |= {
        "log_loss": _mean(np.logaddexp(0, np.where(labels == 1, -logits, logits)), weights),
        "baseline_log_loss": _mean(-np.log(np.where(labels == 1, constant, 1 - constant)), weights),
        "calibration": _mean(scores, weights) / rate,
    }
    return _defined(metrics | _closeness(scores, labels, weights))


@np.errstate(all="ignore")
def regression_metrics(scores: np.ndarray, truth: Truth, mean: float | None = None) -> Metrics:
    scores, labels, weights, _ = _counted(scores, truth)
    errors = labels - (_mean(labels, weights) if mean is None else mean)
    baseline = np.sqrt(_mean(errors**2, weights))
    return _defined(_closeness(scores, labels, weights) | {"baseline_rmse": baseline})


def calibration_curve(scores: np.ndarray, truth: Truth) -> list[dict[str, float]]:
    """The mean score and the mean label of each tenth of the rows, by score."""
    scores, labels, weights, _ = _counted(scores, truth)
    tenths = np.array_split(scores.argsort(kind="stable"), min(10, len(scores)))
    return [
        {
            "score": float(_mean(scores[rows], weights[rows])),
            "label": float(_mean(labels[rows], weights[rows])),
        }
        for rows in tenths
    ]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _counted(
    outputs: np.ndarray, truth: Truth
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
    """The outputs, labels, weights and groups of the rows whose weight is not 0."""
    outputs = outputs.astype(np.float64)
    if truth.weights is None:
        return outputs, truth.labels, np.ones(len(outputs)), truth.groups
    rows = truth.weights > 0
    weights = truth.weights[rows]
    return outputs[rows], truth.labels[rows], weights, None if truth.groups is None else truth.groups[rows]


def _auc_within(groups: np.ndarray, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """The mean AUC of the groups that have both labels, each counted by the weight of its rows."""
    if not len(logits):
        return np.nan
    order = logits.argsort()
    order = order[groups[order].argsort(kind="stable")]
    groups, logits, labels, weights = (each[order] for each in (groups, logits, labels, weights))
    starts_group = np.concatenate([[True], groups[1:] != groups[:-1]])
    # A run is the rows of a group that tie. Each of its clicks beats the earlier runs and half of its own.
    runs = np.flatnonzero(starts_group | np.concatenate([[True], logits[1:] != logits[:-1]]))
    clicks, others = (np.add.reduceat(weights * share, runs) for share in (labels, 1 - labels))
    first_runs, owners = np.flatnonzero(starts_group[runs]), starts_group[runs].cumsum() - 1
    earlier = others.cumsum() - others
    beaten = earlier - earlier[first_runs][owners] + others / 2
    wins, clicks, others = (np.add.reduceat(each, first_runs) for each in (clicks * beaten, clicks, others))
    both = (clicks > 0) & (others > 0)
    return _mean((wins / clicks / others)[both].clip(0, 1), (clicks + others)[both])


def _closeness(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    x, y = scores - _mean(scores, weights), labels - _mean(labels, weights)
    pearson = _mean(x * y, weights) / np.sqrt(_mean(x * x, weights)) / np.sqrt(_mean(y * y, weights))
    both_vary = len(scores) > 1 and np.ptp(scores) > 0 and np.ptp(labels) > 0
    return {
        "pearson": np.clip(pearson, -1, 1) if both_vary and np.isfinite(pearson) else np.nan,
        "rmse": np.sqrt(_mean((scores - labels) ** 2, weights)),
    }


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    """NaN if there are none."""
    return (values * weights).sum() / weights.sum()


def _defined(metrics: dict[str, float]) -> Metrics:
    return {name: float(value) if np.isfinite(value) else None for name, value in metrics.items()}
