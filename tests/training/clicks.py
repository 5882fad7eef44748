"""A small synthetic click log, and a quick run on it."""

import csv
import math
import random

from safetensors.torch import load_file

from fastctr.training import train

SMALL = {"embed_dim": 4, "hidden": [8], "dropout": 0.0}


def rows(count=400, seed=0):
    """A click is likely where the user's parity is the item's, which no linear model can tell."""
    draw, found = random.Random(seed), []
    for _ in range(count):
        user, item, price = draw.randrange(6), draw.randrange(4), draw.gauss(0, 1)
        logit = 3 * (-1) ** (user + item) + price / 2
        click = int(draw.random() < 1 / (1 + math.exp(-logit)))
        found.append({"user": f"u{user}", "item": f"i{item}", "price": round(price + 5, 3), "click": click})
    return found


def write(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return path


def tables(name="FM", **given):
    given["training"] = {"epochs": 2, "batch_size": 64, "learning_rate": 0.05} | given.get("training", {})
    given["data"] = {"label": "click"} | given.get("data", {})
    given["model"] = (SMALL if name in ("DeepFM", "DNN") else {}) | given.get("model", {})
    return given


def fit(source, out, name="FM", *, valid=None, test=None, init=None, overwrite=False, quiet=True, **given):
    config = tables(name, **given)
    return train(
        source,
        model=name,
        out=out,
        valid=valid,
        test=test,
        init=init,
        config=config,
        overwrite=overwrite,
        quiet=quiet,
    )


def weights(folder):
    return load_file(folder / "model" / "weights.safetensors")
