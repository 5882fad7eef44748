"""Time, peak memory, and the limits of the machine."""

import itertools
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

Call = Callable[[], object]
T = TypeVar("T")

_TURN = 0.05  # the least seconds of one contender's turn


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _turn(call: Call, device: torch.device, least: float = _TURN) -> float:
    """Seconds a call. The calls go out in doubling runs, so that a GPU is seldom waited for."""
    _wait(device)
    start, count, elapsed = time.perf_counter(), 0, 0.0
    while count == 0 or elapsed < least:
        run = max(count, 1)
        for _ in range(run):
            call()
        _wait(device)
        count, elapsed = count + run, time.perf_counter() - start
    return elapsed / count


def race(
    calls: Mapping[str, Call], device: torch.device, rounds: int, turn: float = _TURN
) -> dict[str, float]:
    """Median seconds of calls that are already warm. They take turns, so that drift hits them alike.

    A call that runs out of memory is missing from the result.
    """
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name in list(turns):
            seconds = unless_out_of_memory(partial(_turn, calls[name], device, turn))
            if seconds is None:
                del turns[name]
            else:
                turns[name].append(seconds)
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def _waits_for_the_gpu(call: Call) -> bool:
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(previous)
    return False


def as_graph(call: Call) -> Call | None:
    """The replay of a warm call as a CUDA graph, which takes Python and the launches out of its time.

    None for a call that waits for the GPU, as no graph can.
    """
    if _waits_for_the_gpu(call):
        return None
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # cuBLAS sets itself up once for each stream
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def peak_memory(call: Call, device: torch.device) -> int:
    """The most bytes that the call holds at once from torch's allocator, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    # The raw events: the profiler's summary nets out what an op allocates and frees, such as our scratch.
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def unless_out_of_memory(call: Callable[[], T]) -> T | None:
    try:
        return call()
    except (MemoryError, torch.OutOfMemoryError):
        return None
    except RuntimeError as error:  # the CPU's allocators have no exception type of their own
        if re.search("can't allocate memory|out of memory|not enough memory|bad_alloc", str(error)):
            return None
        raise


def _proc_bytes(path: str, key: str) -> int:
    return 1024 * int(Path(path).read_text().split(f"{key}:")[1].split()[0])


@contextmanager
def within_free_memory(device: torch.device) -> Iterator[None]:
    """Makes an allocation past the free memory fail. Linux would grant it, and then kill the process."""
    if sys.platform != "linux" or device.type != "cpu":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _proc_bytes("/proc/self/status", "VmData") + _proc_bytes("/proc/meminfo", "MemAvailable")
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _best(call: Call, device: torch.device, rounds: int) -> float:
    """A limit is the best turn, not the median: a disturbance would raise the floor and flatter the ops."""
    return min(_turn(call, device) for _ in range(rounds))


def copy_bandwidth(device: torch.device, rounds: int) -> float:
    """Bytes a second, read plus written, of a copy too large for the caches."""
    source, target = torch.ones(2, 2**28 if device.type == "cuda" else 2**25, device=device)
    return 2 * source.nbytes / _best(partial(target.copy_, source), device, rounds)


def matrix_rate(device: torch.device, dtype: torch.dtype, rounds: int) -> float:
    """Operations a second of a large matrix product, by the fastest route open to a kernel in `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)  # few CPUs multiply 16-bit numbers as they are
    layouts: list[Callable[[torch.Tensor], torch.Tensor]] = [
        partial(torch.Tensor.to, dtype=d) for d in {dtype, wide}
    ]
    if device.type == "cpu" and wide == torch.float32 and torch.backends.mkldnn.is_available():
        layouts.append(torch.Tensor.to_mkldnn)  # on AMD processors, much the faster of torch's two libraries

    rates = []
    for layout in layouts:
        for side in (384, 768, 1536, 3072, 6144):
            matrix = layout(torch.randn(side, side, device=device))
            product = partial(torch.nn.functional.linear, matrix, matrix)
            if _best(product, device, 2) > _TURN:
                break
        rates.append(2 * side**3 / _best(product, device, rounds))
    return max(rates)
