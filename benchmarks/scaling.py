"""How forward plus backward scales on the CPU, from one thread to two and to ten times the batch.

python benchmarks/scaling.py [OP ...]
"""

import sys
from functools import partial

import torch

from fastctr.bench._cases import Case, select
from fastctr.bench._measure import Call, race
from fastctr.bench._workload import Workload

CPU = torch.device("cpu")


def step(case: Case, scale: int) -> Call:
    scaled = Case(case.row, case.config | {"batch": scale * case.config["batch"]})
    return Workload(scaled, CPU, torch.float32).step(case.row.op)


def on_threads(threads: int, call: Call) -> None:
    torch.set_num_threads(threads)
    call()


def main(names: list[str]) -> None:
    print(f"{'':<50}{'1 thread':>12}{'2 threads':>12}{'speed-up':>10}{'10x batch':>12}")
    for case in select(names):
        small, large = step(case, 1), step(case, 10)
        calls = {
            "one": partial(on_threads, 1, small),
            "two": partial(on_threads, 2, small),
            "large": partial(on_threads, 2, large),
        }
        race(calls, CPU, rounds=1)  # warms them up
        one, two, tenfold = race(calls, CPU, rounds=7).values()
        print(
            f"{case!s:<50}{one * 1e3:9.2f} ms{two * 1e3:9.2f} ms{one / two:9.2f}x{tenfold / two:11.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
