"""The `fastctr` command. A subcommand is a module with `EXAMPLE`, `add_arguments(parser)` and `run(args)`."""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from .. import __version__, _startup
from . import _bench, _evaluate, _export, _predict, _recommend, _train
from ._signals import run_interruptibly

__all__ = ["main"]

_COMMANDS = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "recommend": _recommend,
    "export": _export,
    "bench": _bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status.

    That is 0, 1 for a failed check, 2 for bad input, 130 after Ctrl-C, or 143 after SIGTERM.
    """
    _startup.finish()
    args = _parser().parse_args(argv)
    try:
        return run_interruptibly(lambda: _COMMANDS[args.command].run(args))
    except (ValueError, OSError, ModuleNotFoundError, ArithmeticError) as error:
        print(f"fastctr {args.command}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1 if isinstance(error, ArithmeticError) else 2


def _parser() -> argparse.ArgumentParser:
    first_steps = "\n".join(module.EXAMPLE.splitlines()[0] for module in (_train, _predict, _bench))
    parser = argparse.ArgumentParser(prog="fastctr", **_showing(first_steps))
    parser.add_argument("--version", action="version", version=f"fastctr {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, **_showing(module.EXAMPLE))
        )
    return parser


def _showing(example: str) -> dict[str, Any]:
    """The options of a parser whose help ends in an example."""
    return {
        "epilog": f"example:\n{textwrap.indent(example, '  ')}",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
