"""Inputs so small that a peer's few torch calls are as quick as a fused op, whose autograd is in Python.

Each rule takes the module and its method's first argument. The limits are where the two met on a CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rule = Callable[[Any, Tensor], bool]


def applies(rule: Rule, module: Any, x: Any) -> bool:
    """Never in a compiled graph, which has no such overhead and should not depend on the batch size."""
    return not torch.compiler.is_compiling() and isinstance(x, Tensor) and x.is_cpu and rule(module, x)


def pooling(module: Any, x: Tensor) -> bool:
    return torch.is_grad_enabled() and x.numel() < 2**15


def inner_product(module: Any, x: Tensor) -> bool:
    """Against a peer that uses one batched matrix product."""
    return torch.is_grad_enabled() and x.shape[0] < 8


def cin_layer(conv: Any, x: Tensor) -> bool:
    """Where each layer is a call of its own. A whole stack in one call always gains."""
    columns = x.shape[0] * x.shape[-1]
    if columns >= 64 or not torch.is_grad_enabled() or not isinstance(conv, torch.nn.Conv1d):
        return False
    return columns * conv.in_channels * conv.out_channels < 2**20


def cin_layers(module: Any, x: Tensor) -> bool:
    return cin_layer(next(iter(module.conv_layers), None), x)


def cross(module: Any, x: Tensor) -> bool:
    """Stacking the weights costs about as much as two of the peer's layers."""
    return module.num_layers < 3 and x.numel() < 2**15


def field_aware(module: Any, x: Tensor) -> bool:
    """Against a peer that selects the pairs with a mask."""
    return x.numel() < 2**14
