"""Print a trained model's metrics on a labelled file, as JSON."""

import argparse
import json

from ..training import evaluate
from ._options import add_data, add_device, add_folder, reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    add_data(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    print(json.dumps(evaluate(args.folder, args.data, device=args.device, **reading(args)), indent=2))
    return 0
