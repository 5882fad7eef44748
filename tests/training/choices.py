"""A small log of choices for the matching tests, and a run on it. As a script: the second of two ranks."""

import random
import sys
from datetime import timedelta
from pathlib import Path

from torch import distributed as dist

from fastctr.training import train

GROUPS, ITEMS = 4, 12  # a user chooses among the items of their group


def rows(users=60, length=8):
    """(user, item, time), by time. A user walks round the group's items, from a random one."""
    draw = random.Random(0)
    starts = [draw.randrange(ITEMS) for _ in range(users)]
    return [
        (f"u{user}", f"g{user % GROUPS}i{(start + step) % ITEMS}", step)
        for step in range(length)
        for user, start in enumerate(starts)
    ]


def write(path, rows, header=("user", "item", "time")):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def fit(path, out, name="GMF", *, quiet=True, **tables):
    tables["training"] = {"epochs": 2, "batch_size": 64, "learning_rate": 0.03} | tables.get("training", {})
    return train(path, model=name, out=out, config=tables, quiet=quiet, user="user", item="item")


# 300 samples in batches of 23 leave the last batch one, and so the second rank none.
SHARED = {
    "name": "TransRec",
    "model": {"sparse": True},
    "matching": {"sample_l2": 0.01},
    "training": {"batch_size": 23, "optimizer": "sgd", "learning_rate": 0.5, "device": "cpu"},
}


def fit_as_rank(rank, folder):
    store, timeout = (folder / "store").as_uri(), timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timeout)
    try:
        fit(folder / "log.csv", folder / "two", **SHARED)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    fit_as_rank(1, Path(sys.argv[1]))
