"""Runs one line of a documented shell block, at a tiny size. A program that is not known here fails."""

import importlib
import os
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import fastctr
from fastctr import cli

ROOT = Path(__file__).parents[2]
_TINY_BENCH = {"--batch": "4", "--fields": "4", "--dim": "3"}


def _process(*arguments, cwd=None):
    paths = os.pathsep.join([str(Path(fastctr.__file__).parents[1]), str(ROOT)])
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _fastctr(command, *arguments):
    arguments = list(arguments)
    if command == "bench" and "--load" not in arguments:
        for option, value in _TINY_BENCH.items():
            if option in arguments:
                arguments[arguments.index(option) + 1] = value
            else:
                arguments += [option, value]
        arguments.append("--quick")
    # What Inductor makes of the rivals is torch's affair, and takes it a minute.
    with mock.patch("torch.compile", lambda function, **options: function):
        assert cli.main([command, *arguments]) == 0


def _benchmark(module, *arguments):
    if module == "benchmarks.figures":
        return  # test_figures.py compares its output with the pages, and leaves them alone
    if module == "benchmarks.accuracy":
        return _accuracy(*arguments)
    if module == "benchmarks.accuracy.logistic":
        assert importlib.import_module(module).measure(Path(*arguments)).rows
        return
    with mock.patch.object(sys, "argv", [module, *arguments, "--quick"]):
        importlib.import_module(module).main()


def _accuracy(*arguments):
    """The real entries' names, each on one small file."""
    benchmark = importlib.import_module("benchmarks.accuracy.__main__")
    files, options = {"data": "avazu/train-10k"}, {"model": "LR", "label": "click", "epochs": 1}
    names = ["frappe/FM", "pcrec/alone/0"]
    assert set(names) <= {entry.name for entry in benchmark.ENTRIES}
    entries = [benchmark.Entry(name, files, options) for name in names]
    assert benchmark.main([*arguments, "--json", "accuracy.json"], entries) == 0


def _python(first, *arguments):
    if first == "-m":
        return _benchmark(*arguments)
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
        main = runpy.run_path(str(ROOT / first))["main"]
    return main(list(arguments)) if arguments else main(rows=200, epochs=1)


def _pytest(*arguments):
    if "--backend" in arguments:
        return  # `make cuda-check` builds the emulator, and runs this
    _process(sys.executable, "-m", "pytest", *arguments, "--quick", "--benchmark-disable", cwd=ROOT)


def _torchrun(*arguments):
    if "examples/train_torchrec.py" in arguments:
        return  # tests/models/test_two_ranks.py runs it on two ranks, with fewer rows
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    _process(sys.executable, "-m", "torch.distributed.run", *address, *arguments)


def _make(*arguments):
    _process("make", "--dry-run", *arguments, cwd=ROOT)


_PROGRAMS = {"fastctr": _fastctr, "python": _python, "pytest": _pytest, "torchrun": _torchrun, "make": _make}


def run(line):
    program, *arguments = shlex.split(line, comments=True)
    if program in ("pip", "export"):  # these would change the machine
        _process("bash", "-n", "-c", line)
    else:
        _PROGRAMS[program](*arguments)
