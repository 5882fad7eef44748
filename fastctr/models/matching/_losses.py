"""Mean losses over scores [B,1+N], whose first column is the positive item's."""

import torch
from torch import Tensor
from torch.nn import functional


def _widened(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def _shortfalls(scores: Tensor) -> Tensor:
    """Each negative's score less its positive's."""
    scores = _widened(scores)
    return scores[:, 1:] - scores[:, :1]


def bce(scores: Tensor) -> Tensor:
    return functional.softplus(_widened(torch.cat([-scores[:, :1], scores[:, 1:]], 1))).mean()


def bpr(scores: Tensor) -> Tensor:
    return functional.softplus(_shortfalls(scores)).mean()


def hinge(scores: Tensor, margin: float) -> Tensor:
    return (margin + _shortfalls(scores)).relu().mean()


OBJECTIVES = {"bce": bce, "bpr": bpr}
