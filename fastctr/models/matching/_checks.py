"""Checks of options and shapes. Each error starts with the name of its owner's class."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor


def require_sizes(owner: object, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | Integral) or size < 1:
            raise ValueError(f"{type(owner).__name__}: {name} must be an integer of at least 1, got {size!r}")


def require_choice(owner: object, name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{type(owner).__name__}: {name} must be one of {list(choices)}, got {value!r}")


def require_ids(owner: object, name: str, ids: Tensor, *layouts: str, batch: int | None = None) -> None:
    """`ids` is an integer tensor with the axes of one of the layouts, such as "BN", and `batch` rows."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        got = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"{type(owner).__name__}: {name} must be an int32 or int64 tensor, got {got}")
    if ids.dim() not in [len(layout) for layout in layouts] or (batch is not None and ids.shape[0] != batch):
        wanted = " or ".join(f"[{','.join(layout)}]" for layout in layouts)
        wanted += "" if batch is None else f" with B = {batch}"
        raise ValueError(f"{type(owner).__name__}: {name} must be {wanted}, got {list(ids.shape)}")
