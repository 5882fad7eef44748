"""Checks of options and shapes. Each error starts with the name of its owner's class."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor


def is_size(size: object, least: int = 1) -> bool:
    return isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= least


def require_sizes(owner: object, least: int = 1, /, **sizes: int) -> None:
    for name, size in sizes.items():
        if not is_size(size, least):
            raise ValueError(
                f"{type(owner).__name__}: {name} must be an integer of at least {least}, got {size!r}"
            )


def require_choice(owner: object, name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        wanted = ", ".join(map(repr, choices))
        raise ValueError(f"{type(owner).__name__}: {name} must be one of {wanted}, got {value!r}")


def require_tensor(owner: object, name: str, given: Tensor, device: torch.device | None = None) -> None:
    if not isinstance(given, Tensor):
        raise TypeError(f"{type(owner).__name__}: {name} must be a tensor, got {type(given).__name__}")
    if device is not None and given.device != device:
        raise ValueError(
            f"{type(owner).__name__}: {name} must be on {device} like the model, got {given.device}"
        )


def require_integers(owner: object, name: str, ids: Tensor) -> None:
    require_tensor(owner, name, ids)
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{type(owner).__name__}: {name} must be int32 or int64, got {ids.dtype}")


def require_ids(owner: object, name: str, ids: Tensor, *layouts: str, batch: int | None = None) -> None:
    """`ids` is an integer tensor with the axes of one of the layouts, such as "BN", and `batch` rows."""
    require_integers(owner, name, ids)
    if ids.dim() not in [len(layout) for layout in layouts] or (batch is not None and ids.shape[0] != batch):
        wanted = " or ".join(f"[{','.join(layout)}]" for layout in layouts)
        wanted += "" if batch is None else f" with B = {batch}"
        raise ValueError(f"{type(owner).__name__}: {name} must be {wanted}, got {list(ids.shape)}")
