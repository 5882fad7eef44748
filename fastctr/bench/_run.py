"""Runs cases and gathers the report. docs/bench.md describes its JSON."""

import math
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import __version__, build_info
from .._catalog import Function, Row
from .._library import _C
from ._cases import Case
from ._measure import Call, as_graph, copy_bandwidth, matrix_rate, peak_memory, race, unless_out_of_memory
from ._mkl import mkl_setting
from ._report import OURS, Record
from ._workload import Workload


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    compile: bool
    rounds: int
    graphs: bool = False  # time replays of CUDA graphs
    tf32: bool = False  # torch's settings allow it


def contenders(row: Row) -> dict[str, Function]:
    return {OURS: row.op, "usual": row.usual} | ({"tuned": row.tuned} if row.tuned else {})


def processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def describe_machine(settings: Settings) -> Record:
    return {
        "processor": processor(settings.device),
        "device": settings.device.type,
        "dtype": str(settings.dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "isa": build_info()["isa"],
        "mkl": mkl_setting(),
        "torch": str(torch.__version__),
        "fastctr": __version__,
        "rounds": settings.rounds,
        "graphs": settings.graphs,
        "tf32": settings.tf32,
        "bytes_per_second": copy_bandwidth(settings.device, settings.rounds),
        "flops_per_second": matrix_rate(settings.device, settings.dtype, settings.rounds),
    }


def _warm_up(work: Workload, function: Function, twice: bool) -> int:
    """Runs a contender for the first time, and gives the peak memory of its step."""
    if twice:  # what the first call allocates once, in the compiler or in cuBLAS, is not the step's
        work.step(function)()
        with torch.no_grad():
            work.forward(function)()
    return peak_memory(work.step(function), work.device)


def _time(calls: dict[str, Call], settings: Settings) -> tuple[dict[str, float], set[str]]:
    """The seconds of each call, and the names of those that were timed as graphs."""
    replays = {}
    if settings.graphs:
        captured = {name: unless_out_of_memory(partial(as_graph, call)) for name, call in calls.items()}
        replays = {name: replay for name, replay in captured.items() if replay}
    return race(calls | replays, settings.device, settings.rounds), set(replays)


def run_case(case: Case, settings: Settings, machine: Record, progress: Callable[[str], None]) -> Record:
    """Checks the op and, if it is right, measures it and its rivals. One out of memory gets None."""
    row, device = case.row, settings.device
    progress("checking")
    work = Workload(case, device, settings.dtype, settings.tf32)
    _C.routes_taken()  # forgets those of earlier calls
    error, right = work.check(row.op)
    moved, flops = work.least_bytes(), row.flops(**case.config)
    record: dict[str, Any] = {
        "op": row.name,
        "shape": case.shape,
        "config": case.config,
        "headline": case.config not in row.configs[1:],
        "error": error if math.isfinite(error) else None,
        "right": right,
        "routes": _C.routes_taken(),
        "bytes": moved,
        "flops": flops,
        "floor_seconds": max(moved / machine["bytes_per_second"], flops / machine["flops_per_second"]),
        "contenders": {},
    }
    if not right:
        return record

    eager, compiled = contenders(row), {}
    if settings.compile:
        torch.compiler.reset()
        compiled = {
            f"compiled {name}": torch.compile(f, dynamic=False) for name, f in eager.items() if name != OURS
        }
    field = eager | compiled
    peaks = {}
    for name, function in field.items():
        progress(f"warming up {name}")
        peaks[name] = unless_out_of_memory(
            partial(_warm_up, work, function, name in compiled or device.type == "cuda")
        )

    progress("timing forward plus backward")
    warm = [name for name in field if peaks[name] is not None]
    steps, replayed = _time({name: work.step(field[name]) for name in warm}, settings)
    progress("timing forward")
    with torch.no_grad():
        forwards, _ = _time({name: work.forward(field[name]) for name in steps}, settings)
    record["contenders"] = dict.fromkeys(field) | {
        name: {"forward_seconds": forwards[name], "step_seconds": steps[name], "peak_bytes": peaks[name]}
        for name in forwards
    }
    if settings.graphs:
        record["not_captured"] = [name for name in forwards if name not in replayed]
    return record
