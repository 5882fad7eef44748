"""Installs the last commit from source in each way that a user might, in a new environment.

The environment has the torch of this interpreter. An isolated build fetches its own, usually one with CUDA.
With ccache installed, torch compiles through it, and the builds share the kernels' objects.
"""

import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from ._commands import ROOT, new_environment, run

BUILD_TOOLS = ["setuptools>=77", "ninja", "pybind11", "numpy"]


def check(folder: Path) -> None:
    clone, dist = folder / "clone", folder / "dist"
    run("git", "clone", "--quiet", ROOT, clone)
    make_sdist = f"from setuptools import build_meta; build_meta.build_sdist({str(dist)!r})"
    run(sys.executable, "-c", make_sdist, cwd=clone)
    [sdist], repository = dist.glob("*.tar.gz"), f"git+{clone.as_uri()}"
    torch = f"torch=={version('torch').partition('+')[0]}"
    python = new_environment(folder / "venv", sys.executable, torch, *BUILD_TOOLS)
    os.environ.update(
        PATH=os.pathsep.join([str(python.parent), os.environ["PATH"]]),
        CCACHE_BASEDIR=tempfile.gettempdir(),  # pip builds in a new folder every time
        CCACHE_NOHASHDIR="1",
        FASTCTR_CUDA="0",
        PIP_NO_CACHE_DIR="1",  # or a wheel from one route might serve the next
    )
    for isolation in ([], ["--no-build-isolation"]):
        for source in (sdist.as_uri(), repository):
            run(python, "-m", "pip", "install", "--quiet", *isolation, f"fastctr[train] @ {source}")
            run(python, ROOT / "tools" / "try_install.py")
            run(python, "-m", "pip", "uninstall", "--yes", "fastctr")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
    print("install-check passed")
