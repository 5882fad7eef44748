"""The arguments that several commands share."""

import argparse
from typing import Any

from ..training._config import read_config

OUTPUT_FORMATS = ".csv or .tsv, compressed or not, or .parquet"


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder that train wrote")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a file with the columns of the training data")
    parser.add_argument("--config", metavar="FILE", help="a TOML file whose [data] says how to read DATA")


def reading(args: argparse.Namespace) -> dict[str, Any]:
    return read_config(args.config).data.reading()
