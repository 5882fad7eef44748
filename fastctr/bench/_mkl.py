"""Gives the rivals MKL's fast kernels on an AMD processor.

MKL, behind `torch.mm`, asks who made the processor, and for AMD may pick kernels of half the speed. That
would flatter us. A library loaded before MKL can answer in its place, so the program starts again with one.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_MARK = "fastctr_answers_mkl"
_ANSWERS = {"mkl_serv_intel_cpu_true": 1, "mkl_serv_intel_cpu": 1, "mkl_serv_cpuiszen": 0, _MARK: 1}
_RESTARTED = "_FASTCTR_EARLIER_PRELOAD"  # holds LD_PRELOAD as it was


def _is_held_back() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return torch.backends.mkl.is_available() and cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()


def mkl_setting() -> str | None:
    """On an AMD processor, "fast" or "stock". None where MKL is absent or needs no help."""
    if not _is_held_back():
        return None
    return "fast" if hasattr(ctypes.CDLL(None), _MARK) else "stock"


def _open_answers() -> int:
    """Compiles the library, and leaves of it only a file descriptor that survives the restart."""
    source = "".join(f"int {name}(void) {{ return {value}; }}\n" for name, value in _ANSWERS.items())
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "answers.so")
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", str(library)]
        subprocess.run(command, input=source, text=True, check=True, capture_output=True)
        descriptor = os.open(library, os.O_RDONLY)
    os.set_inheritable(descriptor, True)
    return descriptor


def restart_with_fast_mkl() -> None:
    """Runs this program again from its start, unless that has been done or would change nothing."""
    if _RESTARTED in os.environ:
        os.environ["LD_PRELOAD"] = os.environ.pop(_RESTARTED)  # child processes do not get the descriptor
        return
    if mkl_setting() != "stock":
        return
    try:
        descriptor = _open_answers()
    except (OSError, subprocess.CalledProcessError):
        print("MKL keeps its slower kernels for AMD: changing that needs a C compiler, cc", file=sys.stderr)
        return
    earlier = os.environ.get("LD_PRELOAD", "")
    changed = {_RESTARTED: earlier, "LD_PRELOAD": f"/proc/self/fd/{descriptor} {earlier}".strip()}
    os.execve(sys.executable, sys.orig_argv, os.environ | changed)
