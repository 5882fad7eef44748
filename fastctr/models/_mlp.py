"""The multi-layer perceptron of every model that has one."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._torch import has_hooks
from ..nn._layer import require_rates
from ..ops._dispatch import _is_dtensor
from ..ops._step.eager import on_kernels
from ..ops._step.norm_relu_dropout import norm_relu_dropout
from ..reference.norm_relu_dropout import draw_seed, hashed_dropout
from ._checks import is_size, require_sizes


def linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    """An `nn.Linear` with Xavier weights and a zero bias."""
    layer = nn.Linear(in_features, out_features, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def checked_sizes(hidden: Sequence[int], name: str = "hidden") -> tuple[int, ...]:
    if not isinstance(hidden, Sequence) or not all(map(is_size, hidden)):
        raise ValueError(f"{name} must be a sequence of positive sizes, got {hidden!r}")
    return tuple(map(int, hidden))


class BatchNorm(nn.BatchNorm1d):
    """Batch norm over [B,N] that also trains on one sample, which it normalises by the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.shape[0] <= 1:
            return functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, training=False, eps=self.eps
            )
        return super().forward(x)

    @torch.no_grad()
    def track(self, statistics: Tensor, batch: int) -> None:
        """Move the running statistics as `forward` would, by a batch's mean and biased variance."""
        mean, variance = statistics
        self.get_buffer("running_mean").lerp_(mean, self.momentum or 0)
        self.get_buffer("running_var").lerp_(variance * (batch / (batch - 1)), self.momentum or 0)
        self.get_buffer("num_batches_tracked").add_(1)


class Dropout(nn.Dropout):
    """On the CPU its mask is the fused kernel's, so a seed gives one result whether or not that runs."""

    def forward(self, x: Tensor) -> Tensor:
        is_matrix = isinstance(x, Tensor) and not _is_dtensor(x) and x.is_cpu and x.dim() == 2
        if self.training and is_matrix and 0 < self.p < 1:
            return hashed_dropout(x, self.p, draw_seed())
        return super().forward(x)


class _Layer(nn.Module):
    """`projection`, whose result is `out_features` wide, then batch norm, ReLU and dropout."""

    def __init__(
        self,
        projection: nn.Module,
        out_features: int,
        dropout: float,
        batch_norm: bool,
        norm_after_relu: bool = False,
    ) -> None:
        super().__init__()
        self.norm_after_relu = norm_after_relu
        self.linear = projection
        self.norm = BatchNorm(out_features) if batch_norm else None
        self.dropout = Dropout(dropout) if dropout else None

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        x = self.linear(x) if added is None else self.linear(x) + added
        if self._can_fuse(x):
            return self._fused(x)
        if self.norm is None:
            x = x.relu()
        else:
            x = self.norm(x.relu()) if self.norm_after_relu else self.norm(x).relu()
        return x if self.dropout is None else self.dropout(x)

    def _can_fuse(self, x: Tensor) -> bool:
        """Only while the two modules are as they were built, and in training mode."""
        norm, dropout = self.norm, self.dropout
        if not self.training or (norm is None and dropout is None) or not on_kernels(x) or x.dim() != 2:
            return False
        if dropout is not None and not (_is_untouched(dropout, Dropout) and dropout.p < 1):
            return False
        if norm is None:
            return True
        is_usual = _is_untouched(norm, BatchNorm) and norm.track_running_stats and norm.momentum is not None
        fits = is_usual and on_kernels(norm.weight, norm.bias) and norm.weight.dtype == x.dtype
        return fits and not self.norm_after_relu and len(x) > 1

    def _fused(self, x: Tensor) -> Tensor:
        norm, rate = self.norm, 0.0 if self.dropout is None else self.dropout.p
        if norm is None:
            return norm_relu_dropout(x, None, None, 0.0, rate)[0]
        x, statistics = norm_relu_dropout(x, norm.weight, norm.bias, norm.eps, rate)
        assert statistics is not None
        norm.track(statistics, len(x))
        return x


def _is_untouched(module: nn.Module, kind: type) -> bool:
    """Whether nothing would miss a call of its `forward`."""
    return type(module) is kind and module.training and not has_hooks(module)


class MLP(nn.Module):
    """Linear, batch norm, ReLU and dropout for each size in `hidden`: [B,in_features] -> [B,out_features].

    It has no head, and with no sizes it is the identity. `norm_after_relu` swaps the middle two steps.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        norm_after_relu: bool = False,
    ) -> None:
        super().__init__()
        require_sizes(self, in_features=in_features)
        require_rates(self, dropout=dropout)
        sizes = (in_features, *checked_sizes(hidden))
        self.in_features, self.out_features = in_features, sizes[-1]
        bias = norm_after_relu or not batch_norm  # batch norm would subtract one that came just before it
        self.layers = nn.ModuleList(
            _Layer(linear(before, size, bias), size, dropout, batch_norm, norm_after_relu)
            for before, size in pairwise(sizes)
        )

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        """`added`, [B,hidden[0]], joins the output of the first Linear."""
        for layer in self.layers:
            x, added = layer(x, added), None
        return x
