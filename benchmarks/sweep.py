"""Every op against the best plain PyTorch over a grid of shapes, to find where it is weakest.

python -m benchmarks.sweep [OP ...] [--scale N] [--json FILE] [--stock-mkl] [--quick]
"""

import argparse
import itertools
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fastctr._catalog import CATALOG, Row
from fastctr.bench._cases import Case
from fastctr.bench._measure import Call, peak_memory, race
from fastctr.bench._mkl import restart_with_fast_mkl
from fastctr.bench._report import OURS
from fastctr.bench._run import contenders
from fastctr.bench._workload import Workload

from ._table import Table

CPU = torch.device("cpu")
FIELDS = (3, 10, 17, 23, 24, 39, 57, 100)
DIMS = (4, 8, 10, 12, 16, 24, 40, 56, 64, 128)
BATCHES = (1, 64, 4096)
TURN, CLEAR_LEAD = 0.004, 1.5
MOST_BYTES, MOST_FLOPS = 64e6, 5e9  # that a rival's forward holds, and that a step needs
TABLE_NUMBERS = 2**22  # the most in field_aware_inner's table

Point = dict[str, Any]


def case_at(row: Row, batch: int, fields: int, dim: int) -> Case:
    """The op's first config at other sizes."""
    config = row.configs[0]
    rows = min(1000 * fields, TABLE_NUMBERS // (fields * dim))
    sizes = {"batch": batch, "fields": fields, "dim": dim, "features": fields * dim, "rows": rows}
    return Case(row, {key: sizes.get(key, value) for key, value in config.items()})


def timed(calls: dict[str, Call]) -> dict[str, float]:
    """One short turn settles a clear lead. A close race is run again, for longer."""
    seconds = race(calls, CPU, 1, TURN)
    close = min(seconds[name] for name in calls if name != OURS) < CLEAR_LEAD * seconds[OURS]
    return race(calls, CPU, 5, TURN) if close else seconds


def measure(work: Workload, rivals: list[str]) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's seconds for forward plus backward, and for the forward with no gradient."""
    functions, names = contenders(work.case.row), [OURS, *rivals]
    steps = {name: work.step(functions[name]) for name in names}
    race(steps, CPU, 1, 0)  # warms them up
    step = timed(steps)
    with torch.no_grad():
        return step, timed({name: work.forward(functions[name]) for name in step})


def column(row: Row, fields: int, dim: int, scale: float) -> Iterator[Point]:
    """Each batch, against the rivals that fit at its size."""
    single = Workload(case_at(row, 1, fields, dim), CPU, torch.float32)
    rivals = {name: function for name, function in contenders(row).items() if name != OURS}
    with torch.no_grad():
        held = {name: peak_memory(single.forward(function), CPU) for name, function in rivals.items()}
    for batch in BATCHES:
        case = case_at(row, batch, fields, dim)
        names = [name for name in rivals if batch * held[name] <= scale * MOST_BYTES]
        if not names or row.flops(**case.config) > scale * MOST_FLOPS:
            return
        step, forward = measure(single if batch == 1 else Workload(case, CPU, torch.float32), names)
        ratios = {
            mode: round(min(seconds[name] for name in names) / seconds[OURS], 2)
            for mode, seconds in (("step", step), ("forward", forward))
        }
        yield {"op": row.name, "shape": f"{batch}x{fields}x{dim}", "seconds": round(step[OURS], 6)} | ratios


def summary(points: list[Point], mode: str) -> list[str]:
    worst, mean = min(points, key=lambda p: p[mode]), statistics.geometric_mean(p[mode] for p in points)
    return [f"{mean:.1f}x", f"{worst[mode]:.2f}x at {worst['shape']}"]


def losses(points: list[Point]) -> str:
    slower = sum(point["step"] < 1 for point in points)
    batched = [point for point in points if not point["shape"].startswith("1x")]
    weak = sum(point["step"] < 1.1 for point in batched)
    return (
        f"At {slower:,} of the {len(points):,} points, a step is slower than plain PyTorch. Of the "
        f"{len(batched):,} points with a batch of 64 or more, {weak:,} gain less than 1.1x."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", metavar="OP", default=list(CATALOG))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the limits on a point's size")
    parser.add_argument("--json", type=Path, help="writes every point")
    parser.add_argument("--stock-mkl", action="store_true", help="on AMD, leaves MKL on its slower kernels")
    parser.add_argument("--quick", action="store_true", help="only the smallest fields and embeddings")
    args = parser.parse_args()
    if not args.stock_mkl and not args.quick:
        restart_with_fast_mkl()

    table = Table(["op", "points", "step, mean", "step, worst", "forward, mean", "forward, worst"])
    grid = list(itertools.product(FIELDS, DIMS))[: 1 if args.quick else None]
    scale = args.scale * (0.01 if args.quick else 1)
    everything: list[Point] = []
    for name in args.ops:
        print(name, file=sys.stderr)
        points = [point for fields, dim in grid for point in column(CATALOG[name], fields, dim, scale)]
        table.rows.append(
            [f"`{name}`", str(len(points)), *summary(points, "step"), *summary(points, "forward")]
        )
        everything += points
        if args.json:
            args.json.write_text("[\n" + ",\n".join(map(json.dumps, everything)) + "\n]\n")
    table.note = losses(everything)
    table.report("sweep", save=args.ops == list(CATALOG) and scale == 1)


if __name__ == "__main__":
    main()
