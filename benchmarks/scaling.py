"""How forward plus backward scales on the CPU, from one thread to two and to ten times the batch.

python -m benchmarks.scaling [OP ...] [--quick]
"""

import argparse
from functools import partial

import torch

from fastctr.bench._cases import Case, select
from fastctr.bench._measure import Call, race
from fastctr.bench._report import ratio
from fastctr.bench._workload import Workload

from ._table import Table

CPU = torch.device("cpu")


def step(case: Case, scale: int) -> Call:
    scaled = Case(case.row, case.config | {"batch": scale * case.config["batch"]})
    return Workload(scaled, CPU, torch.float32).step(case.row.op)


def on_threads(threads: int, call: Call) -> None:
    torch.set_num_threads(threads)
    call()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--quick", action="store_true", help="one round, from a batch of 1")
    args = parser.parse_args()
    table = Table(["op", "shape", "speed-up on two threads", "time of ten times the batch"], text_columns=2)
    for case in select(args.ops, {"batch": ["1"]} if args.quick else {}, first_only=True):
        small, large = step(case, 1), step(case, 10)
        calls = {
            "one": partial(on_threads, 1, small),
            "two": partial(on_threads, 2, small),
            "large": partial(on_threads, 2, large),
        }
        race(calls, CPU, rounds=1, turn=0)  # warms them up
        one, two, tenfold = race(calls, CPU, rounds=1 if args.quick else 5).values()
        table.rows.append([f"`{case.row.name}`", case.shape, ratio(one / two), ratio(tenfold / two)])
    table.report("scaling", save=not args.ops and not args.quick)


if __name__ == "__main__":
    main()
