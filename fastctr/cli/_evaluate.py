"""Print a trained model's metrics on a labelled file, as JSON."""

import argparse
import json

from ..training import evaluate
from ._options import add_data, add_device, add_folder, data_table, model

EXAMPLE = "fastctr evaluate run later.csv --group user"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    add_data(parser)
    parser.add_argument("--weight", metavar="COLUMN", help="sample weights (default: as in training)")
    parser.add_argument("--group", metavar="COLUMN", help="the groups of gauc (default: as in training)")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    data = data_table(args)
    columns = {"weight": args.weight or data.weight, "group": args.group or data.group}
    options = {"model": model(args), "device": args.device, **columns}
    print(json.dumps(evaluate(args.folder, args.data, **options, **data.reading()), indent=2))
    return 0
