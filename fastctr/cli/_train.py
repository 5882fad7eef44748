"""Train a model on a file, and keep its best epoch in a folder."""

import argparse
import os

from .. import models
from ..training import train
from ..training._report import spelled
from ._options import add_device

_KEYWORDS = "model out label user item time valid test seed epochs config device overwrite quiet"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="CSV, TSV, Parquet, libFM or libffm")
    add("--model", required=True, metavar="NAME", help=f"in any letter case: {', '.join(models.__all__)}")
    add("--out", required=True, metavar="DIR", help="the model's folder. A run cut short resumes from it")
    add("--valid", metavar="FILE", help="the validation data (default: split from DATA)")
    add("--test", metavar="FILE", help="the test data (default: split from DATA)")
    add("--seed", type=int, metavar="N", help="for the split and the training (default: 0)")
    add("--epochs", type=int, metavar="N", help="the most to train (default: 100)")
    add("--config", metavar="FILE", help="a TOML file with any other settings")
    add_device(parser)
    add("--overwrite", action="store_true", help="replace what DIR holds, once the new model is complete")
    add("--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("columns").add_argument
    add("--label", metavar="COLUMN", help="what a CTR model predicts")
    add("--user", metavar="COLUMN", help="for a matching model")
    add("--item", metavar="COLUMN", help="for a matching model")
    add("--time", metavar="COLUMN", help="orders a user's items, for a matching model")


def run(args: argparse.Namespace) -> int:
    results = train(args.data, **{key: getattr(args, key) for key in _KEYWORDS.split()})
    for split in ("online", "valid", "test"):
        if split in results and os.environ.get("RANK", "0") == "0":
            print(f"{split}: {spelled(results[split])}")
    return 0
