"""Running other programs, for the tools that build and install the package."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command: str | Path, cwd: Path | None = None, **environment: str) -> None:
    """Shows the command, and exits if it fails."""
    print("==", *(f"{name}={value}" for name, value in environment.items()), *command, flush=True)
    if subprocess.run(command, cwd=cwd, env=os.environ | environment).returncode:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")


def new_environment(folder: Path, python: str | Path, *requirements: str | Path) -> Path:
    """Makes a virtual environment with those packages, and gives its Python."""
    run(python, "-m", "venv", "--clear", folder)
    installed = folder / "bin" / "python"
    run(installed, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)
    return installed
