"""PCRec's drivers: two peers train an epoch each, then cooperate."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist

from .merge import Rule

Build = Callable[[int], tuple[nn.Module, Callable[[int], Any]]]


@contextmanager
def _own_stream(seed: int, peer: int, stage: int) -> Iterator[None]:
    """Seeds the global generators of torch, NumPy and Python from these three alone, and restores them."""
    for_torch, for_numpy, for_python = np.random.SeedSequence([seed, peer, stage]).generate_state(3).tolist()
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"):
            torch.manual_seed(for_torch)
            np.random.seed(for_numpy)
            random.seed(for_python)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


class _Peers:
    def __init__(self, build: Build, *, seed: int = 0, **options: Any) -> None:
        if seed < 0:
            raise ValueError(f"{type(self).__name__}: seed must be at least 0, got {seed}")
        self._seed, self._rule = seed, Rule(**options)
        self._models: list[nn.Module] = []
        self._trainers: list[Callable[[int], Any]] = []
        for peer in range(2):
            with _own_stream(seed, peer, 0):
                built = build(peer)
            if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
                raise TypeError(
                    f"{type(self).__name__}: build must return (model, train), got {type(built).__name__}"
                )
            if not callable(built[1]):
                raise TypeError(
                    f"{type(self).__name__}: train must be callable, got {type(built[1]).__name__}"
                )
            self._models.append(built[0])
            self._trainers.append(built[1])
        self._rule.pair(*self._models)  # a mismatch is better found now than after an epoch

    @property
    def model(self) -> nn.Module:
        """Peer 0, the one that predicts."""
        return self._models[0]

    def train_epoch(self, epoch: int) -> tuple[Any, Any]:
        """Run each peer's `train(epoch)`, then merge the peers. Returns what the two calls returned.

        The random numbers that a peer draws depend only on the seed, the peer and `epoch`, counted from 0.
        """
        if epoch < 0:
            raise ValueError(f"{type(self).__name__}: epoch must be at least 0, got {epoch}")
        results = self._train_both(epoch)
        self._rule.apply(*self._models)
        return results

    def _train(self, peer: int, epoch: int) -> Any:
        with _own_stream(self._seed, peer, epoch + 1):
            return self._trainers[peer](epoch)

    def _train_both(self, epoch: int) -> tuple[Any, Any]:
        raise NotImplementedError


class SerialPeers(_Peers):
    """PCRec in one process: the peers take turns.

    Args:
        build: `build(peer)`, for peer 0 and 1, returns a new model and a function `train(epoch)` that trains
            it for an epoch. Both run with the global generators seeded for that peer, so that each peer has
            its own initialisation, sample order and dropout.
        seed: from which those seeds are derived.
        options: those of `cooperate`.
    """

    def _train_both(self, epoch: int) -> tuple[Any, Any]:
        return self._train(0, epoch), self._train(1, epoch)


class ParallelPeers(_Peers):
    """PCRec on two `torch.distributed` ranks, with the result of `SerialPeers`.

    Each rank builds both peers and trains the one of its own number. The ranks then swap checkpoints and do
    the same merge, so both hold `model` and both get the results of `train_epoch`, which must be picklable.

    Args:
        build, seed, options: as for `SerialPeers`, and the same on both ranks.
        group: a process group of two ranks. By default, the world.
    """

    def __init__(
        self, build: Build, *, seed: int = 0, group: "dist.ProcessGroup | None" = None, **options: Any
    ) -> None:
        if (ranks := dist.get_world_size(group)) != 2:
            raise ValueError(f"ParallelPeers: the process group must have 2 ranks, got {ranks}")
        super().__init__(build, seed=seed, **options)
        self._group = group

    def _train_both(self, epoch: int) -> tuple[Any, Any]:
        own = dist.get_rank(self._group)
        result = self._train(own, epoch)
        state = self._models[own].state_dict()
        state.update({name: value.cpu() for name, value in state.items() if isinstance(value, Tensor)})
        setup = {"seed": self._seed, "epoch": epoch, **vars(self._rule)}
        gathered: list[Any] = [None, None]
        dist.all_gather_object(gathered, (setup, state, result), group=self._group)
        setups, states, results = zip(*gathered, strict=True)
        for key in setup:
            if setups[0][key] != setups[1][key]:
                raise ValueError(
                    f"ParallelPeers: {key} is {setups[0][key]!r} on rank 0, but {setups[1][key]!r} on rank 1"
                )
        self._models[1 - own].load_state_dict(states[1 - own])
        return results[0], results[1]
