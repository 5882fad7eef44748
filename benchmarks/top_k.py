"""GMF's `recommend` against a matrix product with `topk`, which does not order ties.

python -m benchmarks.top_k [--quick]

It runs on one thread. The two take turns, and each gets its least time.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastctr.bench._report import figure, ratio
from fastctr.models import GMF
from fastctr.models.matching import Interactions

from ._table import Table

# users, items, embed_dim, k
SHAPES = [
    (1, 3_706, 8, 10),
    (1, 100_000, 8, 10),
    (1, 100_000, 64, 100),
    (1, 1_000_000, 64, 10),
    (16, 20_000, 32, 10),
    (64, 1_000_000, 8, 1000),
    (64, 1_000_000, 64, 100),
    (1024, 100_000, 128, 10),
    (1024, 20_000, 64, 1000),
    (4096, 1_000, 64, 100),
    (6040, 3_706, 8, 10),
    (6040, 3_706, 64, 100),
]
SEEN_A_USER = 100
PRODUCT_SCORES = 1 << 26  # that the plain form holds at a time


@torch.no_grad()
def plain(model: GMF, users: Tensor, k: int, seen: Tensor | None) -> Tensor:
    best = []
    for some in users.split(max(1, PRODUCT_SCORES // model.num_items)):
        scores = (model.user_embedding.weight[some] * model.head.weight) @ model.item_embedding.weight.T
        if seen is not None:
            scores.scatter_(1, seen[some], -torch.inf)
        best.append(scores.topk(k).values + model.head.bias)
    return torch.cat(best)


def least_times(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    least = [float("inf")] * len(calls)
    for _ in range(rounds):
        for n, call in enumerate(calls):
            turn = time.perf_counter()
            while (start := time.perf_counter()) < turn + 0.05:
                call()
                least[n] = min(least[n], time.perf_counter() - start)
    return least


def row(num_users: int, num_items: int, embed_dim: int, k: int, rounds: int) -> list[str]:
    model, users = GMF(num_users, num_items, embed_dim=embed_dim), torch.arange(num_users)
    lists = torch.randint(num_items, (num_users, SEEN_A_USER))
    pairs = Interactions(num_users, num_items, users.repeat_interleave(SEEN_A_USER), lists.flatten())
    cells = [f"{size:,}" for size in (num_users, num_items, embed_dim, k)]
    for seen_lists, seen in ((None, None), (lists, pairs)):
        theirs = partial(plain, model, users, k, seen_lists)
        ours = partial(model.recommend, users, k, seen=seen)
        torch.testing.assert_close(ours()[0], theirs(), rtol=1e-4, atol=1e-9)
        floor, spent = least_times([theirs, ours], rounds)
        cells += [figure(spent * 1e3), ratio(floor / spent)]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one round of the smallest shape")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    torch.manual_seed(0)
    heading = ["users", "items", "`embed_dim`", "k", "ms", "gain", f"ms, less {SEEN_A_USER} seen", "gain"]
    rows = [row(*SHAPES[0], 1)] if quick else [row(*shape, 5) for shape in SHAPES]
    Table(heading, rows, text_columns=0).report("top_k", save=not quick)


if __name__ == "__main__":
    main()
