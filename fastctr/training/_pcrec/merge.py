"""PCRec's merge of two peers (Enhancing Top-N Item Recommendations by Peer Collaboration, 2022)."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral

import torch
from torch import Tensor, nn

from .layers import Tensors, first_names, leaders, require_alike, tensors_of, weights_of, within

_BLOCK = 1 << 20  # entries that are widened to float64 at a time


def cooperate(
    a: nn.Module,
    b: nn.Module,
    method: str = "layer",
    criterion: str = "entropy",
    alpha: float = 30.0,
    *,
    bins: int = 10,
    gamma: float | None = None,
    percentile: float | None = None,
    only: Iterable[str] | None = None,
) -> dict[str, float]:
    """Merge two modules of one architecture in place, each from the other's values before the merge.

    Args:
        method: "layer" sets each layer of both to mu W_a + (1 - mu) W_b, mu = sigmoid(alpha (H_a - H_b)).
            "parameter" replaces the entries of small magnitude in each weight by the peer's.
        criterion: H, for "layer": the "entropy" of the weight's histogram, or its share of the "l1" norms.
        alpha: how sharply "layer" prefers the greater H. 0 averages.
        bins: of the histogram.
        gamma: for "parameter", replace the entries with |W| < gamma.
        percentile: or those at or below this percentile of their tensor's |W|. 50 if neither is given.
        only: the names of the submodules or tensors to merge. By default, all.

    Returns:
        For each merged tensor, the share of it that `a` kept: mu, or the fraction of entries not replaced.

    Raises:
        ValueError: for a bad option, peers that do not match, or a NaN or infinity. Neither peer is changed.
    """
    return Rule(method, criterion, alpha, bins, gamma, percentile, only).apply(a, b)


@dataclass(frozen=True)
class _Update:
    a: Tensor
    b: Tensor
    kept: float


@dataclass(frozen=True)
class Rule:
    """The options of `cooperate`, checked."""

    method: str = "layer"
    criterion: str = "entropy"
    alpha: float = 30.0
    bins: int = 10
    gamma: float | None = None
    percentile: float | None = None
    only: Iterable[str] | None = None

    def __post_init__(self) -> None:
        gamma, percentile = self.gamma, self.percentile
        for holds, problem in (
            (
                self.method in ("layer", "parameter"),
                f'method must be "layer" or "parameter", got {self.method!r}',
            ),
            (
                self.criterion in ("entropy", "l1"),
                f'criterion must be "entropy" or "l1", got {self.criterion!r}',
            ),
            (0 <= self.alpha < math.inf, f"alpha must be finite and at least 0, got {self.alpha}"),
            (
                isinstance(self.bins, int | Integral) and self.bins >= 2,
                f"bins must be an integer of at least 2, got {self.bins!r}",
            ),
            (gamma is None or percentile is None, "give gamma or percentile, not both"),
            (
                self.method == "parameter" or (gamma is None and percentile is None),
                'gamma and percentile need method="parameter"',
            ),
            (gamma is None or gamma >= 0, f"gamma must be at least 0, got {gamma}"),
            (percentile is None or 0 <= percentile <= 100, f"percentile must be 0 to 100, got {percentile}"),
            (not isinstance(self.only, str), f"only must be a list of names, got {self.only!r}"),
        ):
            if not holds:
                raise ValueError(f"cooperate: {problem}")
        if self.only is not None:
            object.__setattr__(self, "only", tuple(self.only))  # it is read more than once

    def pair(self, a: nn.Module, b: nn.Module) -> tuple[Tensors, Tensors, list[str]]:
        """The tensors of two matching peers, and the names of those in scope: one for each tied group."""
        for peer, module in (("a", a), ("b", b)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"cooperate: peer {peer} must be an nn.Module, got {type(module).__name__}")
        if a is b:
            raise ValueError("cooperate: the peers must be two modules, got one twice")
        ours, theirs = tensors_of(a), tensors_of(b)
        require_alike(ours, theirs)
        scopes = [""] if self.only is None else self.only
        for scope in self.only or ():
            if not any(within(name, scope) for name in ours):
                raise ValueError(f"cooperate: only names {scope!r}, but the peers have no tensor under it")
        names = [
            first
            for name, first in first_names(ours).items()
            if any(within(name, scope) for scope in scopes)
            and ours[name].is_floating_point()
            and ours[name].layout == torch.strided
            and ours[name].numel() > 0
        ]
        return ours, theirs, list(dict.fromkeys(names))

    @torch.no_grad()
    def apply(self, a: nn.Module, b: nn.Module) -> dict[str, float]:
        ours, theirs, names = self.pair(a, b)
        weights = weights_of(a, ours)
        leader = leaders(list(ours), weights)

        def values(name: str) -> tuple[Tensor, Tensor]:
            x, y = ours[name], theirs[name].to(ours[name].device)
            for peer, tensor in (("a", x), ("b", y)):
                # A constant that both hold, such as an attention mask, may be infinite.
                if not tensor.isfinite().all() and not torch.equal(x, y):
                    raise ValueError(f"cooperate: {name} of peer {peer} holds a NaN or an infinity")
            return x, y

        @cache
        def coefficient(weight: str) -> float:
            return self._coefficient(*values(weight))

        # Every result is formed before any is written: an error then leaves both peers whole, and tensors
        # that overlap in memory are all merged from their old values.
        if self.method == "layer":
            updates = {name: _blend(*values(name), coefficient(leader[name])) for name in names}
        else:
            updates = {name: self._replace_small(*values(name)) for name in names if name in weights}
        for name, update in updates.items():
            if update.a is not ours[name]:
                ours[name].copy_(update.a)
                theirs[name].copy_(update.b)
        return {name: update.kept for name, update in updates.items()}

    def _coefficient(self, x: Tensor, y: Tensor) -> float:
        if torch.equal(x, y):
            return 0.5
        if self.criterion == "entropy":
            lead = _entropy(x, self.bins) - _entropy(y, self.bins)
        else:
            norm_x, norm_y = _l1(x), _l1(y)
            lead = (norm_x - norm_y) / (norm_x + norm_y)
        return 0.5 + 0.5 * math.tanh(0.5 * self.alpha * lead)  # the sigmoid, free of overflow

    def _replace_small(self, x: Tensor, y: Tensor) -> _Update:
        small_x, small_y = self._small(x), self._small(y)
        kept = 1 - int(small_x.count_nonzero()) / x.numel()
        return _Update(torch.where(small_x, y, x), torch.where(small_y, x, y), kept)

    def _small(self, weight: Tensor) -> Tensor:
        size = weight.abs()
        if self.gamma is not None:
            return size.to(torch.promote_types(size.dtype, torch.float32)) < self.gamma
        # No entry lies between an interpolated percentile and the entry below it, so that one serves.
        percentile = 50 if self.percentile is None else self.percentile
        rank = math.floor((size.numel() - 1) * percentile / 100)
        return size <= size.flatten().kthvalue(rank + 1).values


def _blend(x: Tensor, y: Tensor, mu: float) -> _Update:
    """mu x + (1 - mu) y, formed once so that both peers get the same bits."""
    merged = x if torch.equal(x, y) else torch.lerp(y, x, mu)
    return _Update(merged, merged, mu)


def _blocks(weight: Tensor) -> Sequence[Tensor]:
    return weight.flatten().split(_BLOCK)


def _l1(weight: Tensor) -> float:
    # NumPy's sum does not depend on the number of threads, which differs between serial and parallel runs.
    return sum(float(block.cpu().double().abs().numpy().sum()) for block in _blocks(weight))


def _entropy(weight: Tensor, bins: int) -> float:
    """Of the entries' shares in equal bins from the least to the greatest, which is in the last bin."""
    low, high = float(weight.min()), float(weight.max())
    if low == high:
        return 0.0
    counts = torch.zeros(bins, dtype=torch.int64)
    for block in _blocks(weight):
        index = ((block.cpu().double() - low) / (high - low) * bins).long().clamp_(max=bins - 1)
        counts += index.bincount(minlength=bins)
    shares = [count / weight.numel() for count in counts.tolist() if count]
    return -math.fsum(share * math.log(share) for share in shares)
