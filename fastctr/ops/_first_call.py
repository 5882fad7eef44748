"""Compares an op's kernels with its reference, before they are trusted on a GPU of an untested kind."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

# The compute capabilities, as (major, minor), on which `make gpu-check` has passed.
PASSED_ARCHITECTURES: frozenset[tuple[int, int]] = frozenset()

# The sizes of the samples: D fills a vector and a tile, and the others leave a ragged edge.
BATCH, FIELDS, DIM, WIDTH = 19, 7, 16, 6
PAIRS = FIELDS * (FIELDS - 1) // 2

# The relative error by norm that counts as a fault: several times what rounding gives.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
TF32_TOLERANCE = TOLERANCES[torch.float16]


class Draw:
    """Seeded tensors, from a generator of its own."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        """Quarters from -1 to 1. Every dtype holds their products, so rounding seldom flips a ReLU."""
        return ((self.indices(9, *shape) - 4) / 4).to(self.dtype)

    def indices(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self.generator, device="cpu").to(self.device)


# From a Draw and the TF32 flag, the arguments of one or more tiny calls.
Samples = Callable[[Draw, bool], list[Sequence[Any]]]
# From a call's arguments, the results and then the gradients. The Draw gives the incoming gradients.
Step = Callable[[Sequence[Any], Draw], Sequence[Tensor]]


def has_passed(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) in PASSED_ARCHITECTURES


def find_fault(
    samples: Samples, kernel: Step, reference: Step, device: torch.device, dtype: torch.dtype
) -> str | None:
    """How the kernels on `device` differ from the reference in float64 on the CPU, if they do.

    This takes a thread of its own, which has none of the caller's state: no autocast, inference mode, hooks
    on saved tensors, dispatch modes or compiler.
    """
    outcome: Future[str | None] = Future()

    def compare() -> None:
        try:
            outcome.set_result(_compare(samples, kernel, reference, device, dtype))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=compare, name="fastctr first call").start()
    return outcome.result()


def _compare(
    samples: Samples, kernel: Step, reference: Step, device: torch.device, dtype: torch.dtype
) -> str | None:
    for tf32 in (False, True) if dtype == torch.float32 else (False,):
        draw, draw_exact = Draw(device, dtype), Draw(torch.device("cpu"), torch.float64)
        for args, exact_args in zip(samples(draw, tf32), samples(draw_exact, tf32), strict=True):
            try:
                found = kernel(args, draw)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                return f"they failed with: {error}"
            expected = reference(exact_args, draw_exact)
            worst = max(_distance(*pair) for pair in zip(found, expected, strict=True))
            if worst > (TF32_TOLERANCE if tf32 else TOLERANCES[dtype]):
                return f"their relative error is {worst:.2g}"
    return None


def _distance(found: Tensor, exact: Tensor) -> float:
    """The relative error by norm. A NaN is infinitely far."""
    error = (found.cpu().double() - exact).norm() / exact.norm()
    return error.nan_to_num(torch.inf, torch.inf).item()
