"""Score each row of a file with a trained model."""

import argparse

from ..training import predict
from ._options import OUTPUT_FORMATS, add_data, add_device, add_folder, reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    add_data(parser)
    parser.add_argument(
        "--out", required=True, metavar="FILE", help=f"a score for each row: {OUTPUT_FORMATS}"
    )
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    predict(args.folder, args.data, out=args.out, device=args.device, **reading(args))
    return 0
