"""Check the ops against their references, and time them beside plain PyTorch."""

import argparse
import importlib.util
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from .. import _startup, build_info
from .._catalog import CATALOG
from ..bench import _report
from ..bench._cases import Case, as_typed, flag, known_values, select
from ..bench._measure import unless_out_of_memory, within_free_memory
from ..bench._mkl import restart_with_fast_mkl
from ..bench._report import Record
from ..bench._run import Settings, describe_machine, run_case

EXAMPLE = "fastctr bench --quick"
# At the batches of the CPU, a GPU would mostly wait for Python.
_SCALES = {"cpu": [1], "cuda": [8, 32]}


def _config_keys() -> dict[str, dict[str, str]]:
    """For each key of the catalog's configs, the ops that have it and a value that it has there."""
    keys: dict[str, dict[str, str]] = {}
    for row in CATALOG.values():
        for key, values in known_values(row).items():
            keys.setdefault(key, {})[row.name] = as_typed(values[0])
    return keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ops", nargs="*", metavar="OP", help=f"any of {', '.join(CATALOG)} (default: all)")
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--dtype", default="float32", choices=["float32", "float64", "bfloat16", "float16"])
    add("--threads", type=int, metavar="N", help="CPU threads (default: torch's)")
    switch = argparse.BooleanOptionalAction
    add("--compile", action=switch, help="add each rival under torch.compile (default: on CUDA)")
    add("--graphs", action=switch, help="time replays of CUDA graphs (default: on CUDA)")
    add("--tf32", action=switch, help="let every contender use TF32 in float32 (default: on CUDA)")
    about = "multiply the built-in batches; repeat it to run several (default: 1, and on CUDA 8 and 32)"
    add("--batch-factor", type=int, action="append", metavar="N", help=about)
    add(
        "--stock-mkl", action="store_true", help="on AMD, leave MKL on the slower kernels that it picks there"
    )
    add("--quick", action="store_true", help="one shape an op, and fewer turns")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="write the results")
    add("--chart", type=Path, metavar="FILE", help="draw the results, as .png, .svg or .pdf")
    add("--markdown", action="store_true", help="print a Markdown table in place of the text")
    add("--load", type=Path, metavar="FILE", help="measure nothing, and show the results that --json wrote")

    about = "Each replaces that value in the built-in shapes. Repeat one to run several values."
    add = parser.add_argument_group("your own shapes", about).add_argument
    for key, examples in _config_keys().items():
        ops = "every op" if len(examples) == len(CATALOG) else ", ".join(examples)
        example = next(iter(examples.values()))
        add(
            flag(key),
            action="append",
            dest=f"config_{key}",
            metavar="X",
            help=f"such as {example}; for {ops}",
        )


def run(args: argparse.Namespace) -> int:
    overrides = {key: texts for key in _config_keys() if (texts := getattr(args, f"config_{key}"))}
    if args.load and (args.ops or overrides or args.batch_factor):
        raise ValueError("--load shows a whole report: it takes no ops or shapes")
    scales = args.batch_factor or _SCALES[args.device]
    if min(scales) < 1:
        raise ValueError(f"--batch-factor must be at least 1, got {min(scales)}")
    cases = select(args.ops, overrides, args.quick, scales)
    if args.chart:
        _chart().require_format(args.chart)
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir():
            raise ValueError(f"{path} is a folder: name a file to write")
        path.parent.mkdir(parents=True, exist_ok=True)

    if args.load:
        machine, records = _report.load(args.load)
        if not args.markdown:
            print(_report.text_heading(machine), *map(_report.text_case, records), sep="\n")
    else:
        if _startup.IS_THE_COMMAND and args.device == "cpu" and not args.stock_mkl:
            restart_with_fast_mkl()
        machine, records = _measure(cases, _settings(args), show=not args.markdown)
    if args.markdown:
        print(_report.markdown(machine, records))
    if args.json:
        _report.save(args.json, machine, records)
    if args.chart:
        _chart().draw(args.chart, machine, records)

    wrong = [f"{record['op']} {record['shape']}" for record in records if not record["right"]]
    if wrong:
        print(f"fastctr bench: wrong results from {'; '.join(wrong)}", file=sys.stderr)
    return 1 if wrong else 0


def _chart() -> ModuleType:
    if importlib.util.find_spec("matplotlib") is None:
        raise ModuleNotFoundError("--chart needs matplotlib: pip install matplotlib")
    return importlib.import_module("fastctr.bench._chart")


def _settings(args: argparse.Namespace) -> Settings:
    if args.threads is not None:
        if args.threads < 1:
            raise ValueError(f"--threads must be at least 1, got {args.threads}")
        torch.set_num_threads(args.threads)
    on_cuda = args.device == "cuda"
    for name in ("graphs", "tf32"):
        if getattr(args, name) and not on_cuda:
            raise ValueError(f"--{name} needs --device cuda")
    tf32 = on_cuda if args.tf32 is None else args.tf32
    if on_cuda:
        if not torch.cuda.is_available():
            raise ValueError(f"--device cuda: torch {torch.__version__} sees no GPU")
        if not build_info()["cuda"]:
            raise ValueError("--device cuda: this build of fastctr has no CUDA kernels")
        # By default conv1d has TF32 and matmul has not, which would set the contenders apart.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    return Settings(
        torch.device(args.device),
        getattr(torch, args.dtype),
        compile=on_cuda if args.compile is None else args.compile,
        rounds=3 if args.quick else 7,
        graphs=on_cuda if args.graphs is None else args.graphs,
        tf32=tf32,
    )


def _measure(cases: list[Case], settings: Settings, show: bool) -> tuple[Record, list[Record]]:
    _status("measuring this machine's copy bandwidth and matrix rate")
    machine, records = describe_machine(settings), []
    _status("")
    if show:
        print(_report.text_heading(machine), flush=True)
    for number, case in enumerate(cases, 1):
        title = f"[{number}/{len(cases)}] {case}"
        _status(title)
        with within_free_memory(settings.device):
            record = unless_out_of_memory(partial(run_case, case, settings, machine, partial(_status, title)))
        _status("")
        if record is None:
            raise ValueError(f"{case} does not fit in memory: choose a smaller --batch")
        records.append(record)
        if show:
            print(_report.text_case(record), flush=True)
    return machine, records


def _status(title: str, stage: str = "") -> None:
    """Progress: on a terminal one line, rewritten at each stage, and in a log a line for each title."""
    if sys.stderr.isatty():
        line = f"{title}: {stage}" if stage else title
        print(
            f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True
        )
    elif title and not stage:
        print(title, file=sys.stderr, flush=True)
