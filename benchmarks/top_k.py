"""GMF's `recommend` against a matrix product with `topk`, which does not order ties.

python benchmarks/top_k.py [ROUNDS]

It runs on one thread. The two take turns, and each gets its least time.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fastctr.models import GMF
from fastctr.models.matching import Interactions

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


def main(rounds: int = 5) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    columns = f"{'plain ms':>12}{'recommend':>12}{'ratio':>7}"
    print(f"{'':27}{'all items':>31}{'without those seen':>31}")
    print(f"{'users':>6}{'items':>10}{'dim':>5}{'k':>6}{columns}{columns}")
    for num_users, num_items, embed_dim, k in SHAPES:
        model, users = GMF(num_users, num_items, embed_dim=embed_dim), torch.arange(num_users)
        lists = torch.randint(num_items, (num_users, SEEN_A_USER))
        pairs = Interactions(num_users, num_items, users.repeat_interleave(SEEN_A_USER), lists.flatten())
        line = f"{num_users:6}{num_items:10}{embed_dim:5}{k:6}"
        for seen_lists, seen in ((None, None), (lists, pairs)):
            theirs = partial(plain, model, users, k, seen_lists)
            ours = partial(model.recommend, users, k, seen=seen)
            torch.testing.assert_close(ours()[0], theirs(), rtol=1e-4, atol=1e-9)
            floor, spent = least_times([theirs, ours], rounds)
            line += f"{floor * 1e3:12.2f}{spent * 1e3:12.2f}{spent / floor:7.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
