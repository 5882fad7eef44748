"""Where a run takes place: its device, its ranks and its random streams."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

_T = TypeVar("_T")


def pick_device(name: str | torch.device | None) -> torch.device:
    """By default the GPU if there is one. Under torchrun, a bare "cuda" is this rank's."""
    kind, colon, index = str(name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise ValueError(f"device must be cpu, cuda or cuda:N, got {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    number = int(index or os.environ.get("LOCAL_RANK", "0"))
    if number >= (count := torch.cuda.device_count()):
        raise ValueError(f"device cuda:{number}: torch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", number)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to the GPU does not wait for the work before it."""
    if device.type == "cpu":
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@contextmanager
def seeded(device: torch.device, *parts: int) -> Iterator[None]:
    """Seeds torch's generators for the CPU and the device from `parts` alone, and then restores them."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[n] for n in gpus)):
            generator.manual_seed(derived_seed(*parts))
        yield


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Adam's averages for rare ids, and weights under L2, decay into denormals, which CPUs are slow at.

    The mode belongs to a thread. It is set on this one and on all its intra-op threads, which afterwards have
    the mode that this one had.
    """
    before = sys.float_info.min / 2 == 0
    _set_flush_denormal(True)
    try:
        yield
    finally:
        _set_flush_denormal(before)


def _set_flush_denormal(flush: bool) -> None:
    torch.set_flush_denormal(flush)
    torch.ops.fastctr.share_float_mode()


@dataclass(frozen=True)
class World:
    """The processes that train together. Rank 0 leads: it alone writes, validates and prints."""

    rank: int = 0
    size: int = 1

    def lead(self, work: Callable[[], _T]) -> _T:
        """Runs `work` on rank 0. Every rank gets its result, or its complaint about the input."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (ValueError, OSError, ArithmeticError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def mean(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor / self.size

    def gather(self, value: _T) -> list[_T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values


def in_company() -> bool:
    """Whether `joined` would find other processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def joined(device: torch.device, sparse: bool) -> Iterator[World]:
    """The caller's process group, or else one for the ranks that torchrun started, or else one process."""
    own = in_company() and not dist.is_initialized()
    if own:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # NCCL does not sum sparse gradients. The timeout covers the wait while rank 0 encodes the data.
        backend = "nccl" if device.type == "cuda" and not sparse else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=12))
    try:
        several = dist.is_available() and dist.is_initialized()
        yield World(dist.get_rank(), dist.get_world_size()) if several else World()
    finally:
        if own:
            dist.destroy_process_group()
