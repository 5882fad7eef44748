"""Runs the op, layer and model tests under other releases of torch, on the library that is already built."""

import argparse
import sys
import tempfile
from pathlib import Path

from ._commands import ROOT, new_environment, run

NEEDED = ["numpy", "onnx", "onnxruntime", "onnxscript", "pytest", "pytest-xdist", "setuptools"]
TESTS = ["tests/test_private_torch.py", "tests/ops", "tests/nn", "tests/models"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torches", nargs="+", metavar="REQUIREMENT", help='such as "torch==2.11.*"')
    for requirement in parser.parse_args().torches:
        with tempfile.TemporaryDirectory() as folder:
            python = new_environment(Path(folder), sys.executable, requirement, *NEEDED)
            run(python, "-c", "import torch; print('torch', torch.__version__)")
            options = "--quiet", "--numprocesses=auto", "--maxprocesses=4"
            # The peers are left out, since TorchRec's library is built for one release of torch.
            variables = {"OMP_WAIT_POLICY": "passive", "FASTCTR_PEERS": str(Path(folder, "no-peers"))}
            run(python, "-m", "pytest", *options, *TESTS, cwd=ROOT, **variables)


if __name__ == "__main__":
    main()
