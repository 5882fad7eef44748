"""Which devices have kernels."""

import functools
import warnings

import torch
from torch import Tensor

from .. import _library

_warned: set[str] = set()


def on_host(tensor: Tensor) -> bool:
    """Whether a tensor needs no question about its device. The meta device runs the kernels' shape rules."""
    return tensor.is_cpu or tensor.is_meta


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device, if they cannot."""
    if device.type in ("cpu", "meta"):
        return None
    reason = _library.cuda_obstacle(device) if device.type == "cuda" else "it has them for the CPU and CUDA"
    return reason and f"fastctr has no {device.type} kernels here: {reason}"


def lacks_kernels(device: torch.device) -> bool:
    """Whether there is an obstacle. Each one gives one warning, however many devices have it."""
    reason = obstacle(device)
    if reason is not None and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"{reason}. Plain PyTorch runs in their place.", stacklevel=5)
    return reason is not None


# torch.compile calls it while tracing, as it does the functions of _precision.py.
lacks_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
