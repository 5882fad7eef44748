"""Time and peak memory of whole training steps, for benchmarks that compare models."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastctr.bench._measure import Call, peak_memory, race


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int  # what a step holds beyond the weights and the optimiser's state


def training_step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> Call:
    """Forward, backward and update. It ends by dropping the gradients, so they count in each step's peak."""

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def compare(steps: Mapping[str, Call], rounds: int, device: torch.device | str = "cpu") -> dict[str, Cost]:
    """The median time and the peak memory of each step. They take turns, so that drift hits them alike."""
    device = torch.device(device)
    for step in steps.values():
        step()  # creates the optimiser's state
    peaks = {name: peak_memory(step, device) for name, step in steps.items()}
    return {name: Cost(seconds, peaks[name]) for name, seconds in race(steps, device, rounds).items()}
