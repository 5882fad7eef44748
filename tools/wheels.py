"""Builds a manylinux wheel in dist/ for each Python, and tries the one for this Python in a new environment.

Only the small pybind11 module depends on the version of Python. So the kernels are compiled once, against
this interpreter's torch, and the other Pythons lend only their headers. One that is not on PATH comes from
conda-forge, through micromamba.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import version as version_of
from pathlib import Path

from ._commands import ROOT, new_environment, run

PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
OWN = f"{sys.version_info.major}.{sys.version_info.minor}"
WORK, DIST = ROOT / "build" / "wheels", ROOT / "dist"
TORCHS_LIBRARIES = ["libtorch*", "libc10*", "libcudart*"]
_DESCRIBE = "import sysconfig as s; print(s.get_path('include')); print(s.get_config_var('EXT_SUFFIX'))"


def headers_and_suffix(version: str) -> tuple[str, str]:
    """Where that Python's headers are, and how the names of its extension modules end."""
    fetched = WORK / f"python-{version}"
    for python in (sys.executable if version == OWN else f"python{version}", fetched / "bin" / "python"):
        if shutil.which(python):
            lines = subprocess.run(
                [python, "-c", _DESCRIBE], capture_output=True, text=True
            ).stdout.splitlines()
            if lines and Path(lines[0], "Python.h").exists():
                return lines[0], lines[1]
    if fetched.exists() or not shutil.which("micromamba"):
        raise SystemExit(f"python{version} with its headers must be on PATH, or else micromamba")
    channel = "--override-channels", "--channel", "conda-forge"
    run("micromamba", "create", "--quiet", "--yes", "--prefix", fetched, *channel, f"python={version}")
    return headers_and_suffix(version)


def build(version: str) -> Path:
    include, suffix = headers_and_suffix(version)
    tag = f"cp{version.replace('.', '')}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        steps: list[str | Path] = [
            *("build", "--build-lib", folder / "lib"),
            *("build_ext", "--build-temp", WORK / "objects"),
            *("bdist_wheel", "--bdist-dir", folder / "tree", "--dist-dir", folder),
        ]
        setup = sys.executable, "setup.py", "--quiet"
        run(*setup, *steps, cwd=ROOT, FASTCTR_PYTHON_INCLUDE=include, SETUPTOOLS_EXT_SUFFIX=suffix)
        tags = "--python-tag", tag, "--abi-tag", tag
        run(sys.executable, "-m", "wheel", "tags", "--remove", *tags, *folder.glob("*.whl"))
        left_out = [f"--exclude={pattern}" for pattern in TORCHS_LIBRARIES]
        repaired = folder / "repaired"
        run(sys.executable, "-m", "auditwheel", "repair", *left_out, "-w", repaired, *folder.glob("*.whl"))
        [wheel] = repaired.glob("*.whl")
        require_whole_package(wheel)
        DIST.mkdir(exist_ok=True)
        return Path(shutil.move(wheel, DIST / wheel.name))


def require_whole_package(wheel: Path) -> None:
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "fastctr").rglob("*.py")}
    with zipfile.ZipFile(wheel) as archive:
        if missing := sources - set(archive.namelist()):
            raise SystemExit(f"{wheel.name} lacks {sorted(missing)}")


def try_wheel(wheel: Path) -> None:
    torch = f"torch=={version_of('torch').partition('+')[0]}"
    with tempfile.TemporaryDirectory() as folder:
        python = new_environment(Path(folder), sys.executable, torch, f"{wheel}[train]")
        run(python, ROOT / "tools" / "try_install.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=PYTHONS, help="default: %(default)s")
    wheels = {version: build(version) for version in parser.parse_args().versions}
    if OWN in wheels:
        try_wheel(wheels[OWN])
    print(*wheels.values(), sep="\n")


if __name__ == "__main__":
    main()
