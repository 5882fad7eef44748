from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, positive_sizes, require_positive, xavier_

_ACTIVATIONS = ("dice", "relu", "sigmoid")


class TargetAttention(nn.Module):
    """DIN's attention: the sum of a history's keys, each weighted by how it bears on the query.

    A key's score is head(MLP([q; k; q - k; q * k])). `weight` and `bias` are the MLP's first layer. Padding
    has no effect, in training either, and a history of nothing else gives zero.

    Args:
        hidden: the sizes of the MLP
        activation: "dice", "relu" or "sigmoid"
        softmax: the weights are the softmax of the scores, and not the scores themselves
    """

    def __init__(
        self,
        embed_dim: int,
        hidden: Sequence[int] = (36,),
        activation: str = "dice",
        softmax: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(self, embed_dim=embed_dim)
        if activation not in _ACTIVATIONS:
            raise ValueError(
                f'TargetAttention: activation must be "dice", "relu" or "sigmoid", got {activation!r}'
            )
        self.embed_dim, self.hidden = int(embed_dim), positive_sizes(self, "hidden", hidden)
        self.activation, self.softmax = activation, softmax
        self.weight = parameter(self.hidden[0], 4 * self.embed_dim, device=device, dtype=dtype)
        self.bias = parameter(self.hidden[0], device=device, dtype=dtype)
        self.layers = nn.ModuleList(
            nn.Linear(before, after, device=device, dtype=dtype) for before, after in pairwise(self.hidden)
        )
        self.dice = nn.ModuleList(_Dice(size, device, dtype) for size in self.hidden if activation == "dice")
        # A softmax would cancel the bias.
        self.head = nn.Linear(self.hidden[-1], 1, not softmax, device=device, dtype=dtype)
        self._start()

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()  # so that a seed gives what it gives a new layer
        self._start()

    def _start(self) -> None:
        for module in self.modules():
            if isinstance(module, _Dice):
                module.reset_parameters()
            elif isinstance(module, TargetAttention | nn.Linear):
                xavier_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, query: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
        """query [B,embed_dim], keys [B,T,embed_dim] and mask [B,T], False for padding -> [B,embed_dim]."""
        if mask is not None:
            _check_mask(mask, keys)
            keys = keys.masked_fill(~mask.unsqueeze(2), 0)
        x = self._activated(0, ops.target_projection(query, keys, self.weight, self.bias), mask)
        for n, layer in enumerate(self.layers, 1):
            x = self._activated(n, layer(x), mask)
        weights = self.head(x)
        if self.softmax:
            if mask is not None:  # an empty history keeps its scores, which weigh only zeros
                weights = weights.masked_fill((~mask & mask.any(1, keepdim=True)).unsqueeze(2), -torch.inf)
            weights = weights.squeeze(2).softmax(1).unsqueeze(2)
        return (weights * keys).sum(1)

    def _activated(self, n: int, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.activation == "dice":
            return self.dice[n](x, mask)
        return x.relu() if self.activation == "relu" else x.sigmoid()

    def extra_repr(self) -> str:
        return (
            f"embed_dim={self.embed_dim}, hidden={self.hidden}, activation={self.activation!r}, "
            f"softmax={self.softmax}"
        )


def _check_mask(mask: Tensor, keys: Tensor) -> None:
    if isinstance(mask, torch.fx.Proxy) or torch.jit.is_tracing():  # where sizes are not numbers
        return
    if mask.dtype != torch.bool or keys.dim() != 3 or mask.shape != keys.shape[:2]:
        raise ValueError(
            "TargetAttention: keys must be [B, T, E] and mask [B, T] of bool, "
            f"got {list(keys.shape)} and {list(mask.shape)} of {mask.dtype}"
        )


class _Dice(nn.Module):
    """x (p + alpha (1 - p)) over [B,T,N], where p is the sigmoid of x after batch norm with no affine part.

    The statistics leave the padding out. With fewer than two histories in a batch, the running ones serve.
    """

    running_mean: Tensor
    running_var: Tensor
    momentum, eps = 0.1, 1e-8

    def __init__(self, size: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.alpha = parameter(size, device=device, dtype=dtype)
        self.register_buffer("running_mean", torch.empty(size, device=device, dtype=dtype))
        self.register_buffer("running_var", torch.empty(size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.alpha)
        nn.init.zeros_(self.running_mean)
        nn.init.ones_(self.running_var)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        # Half precision holds neither eps nor the variance of new embeddings.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        mean, variance = self.running_mean.to(wide.dtype), self.running_var.to(wide.dtype)
        if self.training:
            mean, variance = self._statistics(wide, mask, mean, variance)
        p = ((wide - mean) * (variance + self.eps).rsqrt()).sigmoid()
        return (wide * torch.addcmul(self.alpha, p, 1 - self.alpha)).to(x.dtype)

    def _statistics(
        self, x: Tensor, mask: Tensor | None, running_mean: Tensor, running_var: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The batch's, towards which the running ones move. Nothing here waits for the device."""
        mask = torch.ones_like(x[:, :, 0], dtype=torch.bool) if mask is None else mask
        count, enough = mask.sum().clamp(min=2).to(x.dtype), mask.any(1).sum() > 1
        shares = mask.unsqueeze(2) / count
        mean = (x * shares).sum((0, 1))
        variance = ((x - mean).square() * shares).sum((0, 1))
        step = enough.to(x.dtype) * self.momentum
        used = torch.where(enough, mean, running_mean), torch.where(enough, variance, running_var)
        self.running_mean.copy_(running_mean.lerp(mean.detach(), step))
        self.running_var.copy_(running_var.lerp(variance.detach() * count / (count - 1), step))
        return used
