"""The arguments that several commands share."""

import argparse
import pkgutil
import sys
from typing import Any

from ..training._extra import require_extra

OUTPUT_FORMATS = ".csv or .tsv, compressed or not, or .parquet"


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder that train wrote")
    parser.add_argument("--model", metavar="MODULE:CLASS", help="the model's class, if it is your own")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="files with the columns of the training data")
    add_reading(parser)


def add_reading(parser: argparse.ArgumentParser) -> None:
    add_config(parser, "a TOML file whose [data] says how to read DATA", "data.delimiter=';'")


def add_config(parser: argparse.ArgumentParser, meaning: str, example: str) -> None:
    parser.add_argument("--config", metavar="FILE", help=meaning)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="TABLE.KEY=VALUE",
        help=f"any key of the config, as in {example}. It may be repeated, and wins over the file",
    )


def tables(args: argparse.Namespace) -> dict[str, Any]:
    """The config, from --config and --set. A value is read as TOML, or else is text."""
    require_extra()
    from ..training._engine.config import parse_toml, read_tables

    found = read_tables(args.config)
    for setting in args.set:
        path, equals, text = setting.partition("=")
        table, _, key = path.strip().partition(".")
        if not (equals and key):
            raise ValueError(f"--set takes TABLE.KEY=VALUE, as in training.epochs=3, got {setting!r}")
        try:
            value = parse_toml(f"value = {text}")["value"]
        except ValueError:
            value = text
        keys = found.setdefault(table, {})
        key, _, entry = key.partition(".")  # as in features.hashed.site
        earlier = keys[key] if isinstance(keys.get(key), dict) else {}
        keys[key] = earlier | {entry: value} if entry else value
    return found


def data_table(args: argparse.Namespace) -> Any:
    """The config's [data]."""
    require_extra()
    from ..training._engine.config import read_config

    return read_config(tables(args)).data


def reading(args: argparse.Namespace) -> dict[str, Any]:
    return data_table(args).reading()


def model(args: argparse.Namespace) -> Any:
    """A built-in model's name, or the class that MODULE:CLASS names."""
    if args.model is None or ":" not in args.model:
        return args.model
    sys.path.append("")  # the current folder, which `python -m fastctr` has and the script has not
    try:
        return pkgutil.resolve_name(args.model)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"--model {args.model}: {error}") from None
