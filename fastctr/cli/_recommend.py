"""List each user's best items under a trained matching model."""

import argparse
import sys

from ..training import recommend
from ..training._commands.output import delimited
from ..training._commands.recommend import as_columns
from ._options import OUTPUT_FORMATS, add_device, add_folder, add_reading, model, reading

EXAMPLE = "fastctr recommend run --user 196 186 -k 5"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="a file with the user column (default: --user, or all users)")
    add("--user", nargs="+", action="extend", metavar="ID", help="as the training data spelt it")
    add("-k", "--k", type=int, default=10, metavar="N", help="items for each user (default: 10)")
    add("--previous", nargs="+", action="extend", metavar="ID", help="for TransRec, each user's last item")
    add("--include-seen", action="store_true", help="also list the items that the user has chosen")
    add("--out", metavar="FILE", help=f"{OUTPUT_FORMATS} (default: CSV on standard output)")
    add_reading(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    options = {key: getattr(args, key) for key in ("data", "previous", "include_seen", "out", "device")}
    found = recommend(args.folder, args.user, args.k, model=model(args), **options, **reading(args))
    if args.out is None:
        sys.stdout.writelines(delimited(as_columns(found), ","))
    return 0
