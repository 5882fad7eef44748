"""Score each row of a file with a trained model."""

import argparse

from ..training import predict
from ._options import OUTPUT_FORMATS, add_data, add_device, add_folder, model, reading

EXAMPLE = "fastctr predict run new.csv --out scores.parquet --keep request_id"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    add_data(parser)
    parser.add_argument(
        "--out", required=True, metavar="FILE", help=f"a score for each row: {OUTPUT_FORMATS}"
    )
    parser.add_argument(
        "--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="to write beside the score"
    )
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    options = {"out": args.out, "keep": args.keep, "model": model(args), "device": args.device}
    predict(args.folder, args.data, **options, **reading(args))
    return 0
