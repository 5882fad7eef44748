"""Installs the last commit in each way that a user might, in a new environment outside the checkout.

The environment has the torch of this interpreter. An isolated build fetches its own, usually one with CUDA.
After each install, `fastctr bench --quick` checks an op against the reference and times it.
With ccache installed, torch compiles through it, and the builds share the kernels' objects.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD_TOOLS = ["setuptools>=77", "ninja", "pybind11"]
BENCH = ["bench", "--quick", "cross"]
DESCRIBE = "import fastctr, torch; print(fastctr.__file__, torch.__version__, fastctr.build_info())"


def run(*command: str | Path, **environment: str) -> None:
    print("==", *(f"{name}={value}" for name, value in environment.items()), *command, flush=True)
    if subprocess.run(command, env=os.environ | environment).returncode:
        raise SystemExit("install-check failed")


def make_environment(folder: Path) -> None:
    """Makes `python`, `pip` and `fastctr` those of a new environment."""
    run(sys.executable, "-m", "venv", folder / "venv")
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    os.environ.update(
        PATH=os.pathsep.join([str(folder / "venv/bin"), os.environ["PATH"]]),
        CCACHE_BASEDIR=tempfile.gettempdir(),  # pip builds in a new folder every time
        CCACHE_NOHASHDIR="1",
        PIP_COMPILE="0",
        PIP_QUIET="1",
        PIP_NO_CACHE_DIR="1",  # or a wheel from one route might serve the next
    )
    run("pip", "install", f"torch=={version('torch').partition('+')[0]}", "numpy")


def try_install(*arguments: str | Path, **environment: str) -> None:
    run("pip", "install", *arguments, **environment)
    run("python", "-c", DESCRIBE)
    run("fastctr", *BENCH)
    run("pip", "uninstall", "--yes", "fastctr")


def require_whole_package(wheel: Path, clone: Path) -> None:
    tracked = subprocess.check_output(["git", "ls-files", "fastctr"], cwd=clone, text=True).split()
    with zipfile.ZipFile(wheel) as archive:
        if missing := set(tracked) - set(archive.namelist()):
            raise SystemExit(f"{wheel.name} lacks {sorted(missing)}")
        print(wheel.name, "has", *(name for name in archive.namelist() if name.endswith(".so")), flush=True)


def check(folder: Path, others: list[Path]) -> None:
    clone, dist = folder / "clone", folder / "dist"
    run("git", "clone", "--quiet", ROOT, clone)
    os.chdir(clone)
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_sdist({str(dist)!r})")
    os.chdir(folder)
    make_environment(folder)
    [sdist], repository = dist.glob("*.tar.gz"), f"git+{clone.as_uri()}"

    # `pip install SDIST` is these two steps. Only this build may spend minutes on CUDA.
    run("pip", "wheel", "--no-deps", "--wheel-dir", dist, sdist)
    [wheel] = dist.glob("*.whl")
    require_whole_package(wheel, clone)
    try_install(wheel)
    run("pip", "install", "--no-deps", "--target", folder / "wheel", wheel)
    for python in others:
        run(python, "-c", DESCRIBE, PYTHONPATH=str(folder / "wheel"))
        run(python, "-m", "fastctr", *BENCH, PYTHONPATH=str(folder / "wheel"))
    try_install(repository, FASTCTR_CUDA="0")

    run("pip", "install", *BUILD_TOOLS)
    for source in (sdist, repository):
        try_install("--no-build-isolation", source, FASTCTR_CUDA="0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pythons", nargs="*", type=Path, help="interpreters with other versions of torch, to run the wheel"
    )
    others = [python.absolute() for python in parser.parse_args().pythons]
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder), others)
    print("install-check passed")


if __name__ == "__main__":
    main()
