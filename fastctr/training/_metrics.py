"""The metrics of a CTR model. One that the data leave undefined is None."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from ._task import Metrics


def click_metrics(logits: Tensor, labels: Tensor) -> Metrics:
    """AUC and log loss come from the logits, which stay apart where a sigmoid saturates."""
    from sklearn.metrics import roc_auc_score

    logits, labels = logits.double(), labels.double()
    return {
        "auc": float(roc_auc_score(labels.bool().numpy(), logits.numpy())) if _varies(labels) else None,
        "log_loss": float(functional.binary_cross_entropy_with_logits(logits, labels))
        if len(labels)
        else None,
        **regression_metrics(logits.sigmoid(), labels),
    }


def regression_metrics(scores: Tensor, labels: Tensor) -> Metrics:
    scores, labels = scores.double(), labels.double()
    defined = _varies(scores) and _varies(labels)
    with np.errstate(all="ignore"):  # a variance can still underflow
        pearson = float(np.corrcoef(scores.numpy(), labels.numpy())[0, 1]) if defined else np.nan
    return {
        "pearson": pearson if np.isfinite(pearson) else None,
        "rmse": float(functional.mse_loss(scores, labels).sqrt()) if len(labels) else None,
    }


def _varies(values: Tensor) -> bool:
    return len(values) > 1 and bool(values.min() < values.max())
