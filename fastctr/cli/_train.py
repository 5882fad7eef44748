"""Train a model on files, and keep its best epoch in a folder."""

import argparse
import os

from .. import models
from ..training import train
from ..training._engine.report import metrics_line
from ._options import add_config, add_device, model, tables

EXAMPLE = """\
fastctr train monday.csv --model deepfm --label click --out run
fastctr train tuesday.csv --model deepfm --init run --out run --time at --group user"""
_KEYWORDS = "out weight group user item time valid test init seed epochs device overwrite quiet"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data", nargs="*", metavar="DATA", help="files, folders or patterns: CSV, TSV, Parquet, libFM, libffm"
    )
    names = f"in any letter case: {', '.join(models.__all__)}; or MODULE:CLASS for your own"
    add("--model", required=True, metavar="NAME", help=names)
    add("--out", required=True, metavar="DIR", help="the model's folder. A run cut short resumes from it")
    add("--init", metavar="DIR", help="an earlier CTR model to go on from. It may be the same as --out")
    for name, split in (("--valid", "validation"), ("--test", "test")):
        add(name, nargs="+", action="extend", metavar="FILE", help=f"{split} data (default: split from DATA)")
    add("--seed", type=int, metavar="N", help="for the split and the training (default: 0)")
    add("--epochs", type=int, metavar="N", help="the most to train (default: 100)")
    add_config(parser, "a TOML file with any other settings", "training.learning_rate=0.01")
    add_device(parser)
    add("--overwrite", action="store_true", help="replace what DIR holds, once the new model is complete")
    add("--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("columns").add_argument
    predicted = "what a CTR model predicts. MMoE and ESMM take several"
    add("--label", nargs="+", action="append", default=[], metavar="COLUMN", help=predicted)
    add("--weight", metavar="COLUMN", help="sample weights, for a CTR model's loss and metrics")
    add("--group", metavar="COLUMN", help="adds gauc, the AUC within each of its values")
    add("--time", metavar="COLUMN", help="the latest rows are held out: for a matching model, each user's")
    add("--user", metavar="COLUMN", help="for a matching model")
    add("--item", metavar="COLUMN", help="for a matching model")


def run(args: argparse.Namespace) -> int:
    keywords = {key: getattr(args, key) for key in _KEYWORDS.split()}
    data, labels = args.data, [name for words in args.label for name in words]
    if not data:  # in `--label click log.csv`, the flag has taken it
        data, labels = (
            [path for words in args.label for path in words[1:]],
            [words[0] for words in args.label],
        )
    if not data:
        raise ValueError("train needs DATA: one or more files, folders or patterns")
    label = labels[0] if len(labels) == 1 else labels or None
    results = train(data, model=model(args), label=label, config=tables(args), **keywords)
    for split in ("online", "valid", "test"):
        if split in results and os.environ.get("RANK", "0") == "0":
            print(f"{split}: {metrics_line(results[split])}")
    return 0
