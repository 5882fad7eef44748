"""Checks the CUDA kernels on a GPU, and writes one report.

build       builds both libraries in place
test        runs the op suite and tests/cuda on the GPU
memcheck    runs each kernel on one small shape under compute-sanitizer, for stray and misaligned accesses
racecheck   the same, for races in shared memory
bench       runs `fastctr bench` in exact float32, in TF32 and in bfloat16, and prints its tables

The three checks run side by side, and the benchmark alone. Nothing is downloaded or installed.
"""

import argparse
import contextlib
import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]

# The stages that run together, and the seconds that they get: 25 minutes, most of it for torch.compile.
PHASES = {("build",): 240, ("test", "memcheck", "racecheck"): 300, ("bench",): 960}
STAGES = [stage for phase in PHASES for stage in phase]

# There is time for two runs with torch.compile. The third comes first, and leaves them what it does not use.
BENCHES = {
    "exact float32": ["--dtype=float32", "--no-tf32", "--no-compile"],
    "TF32": ["--dtype=float32"],
    "bfloat16": ["--dtype=bfloat16"],
}

EVERY_KERNEL = "tests/cuda/test_every_kernel.py"
GRACE_SECONDS = 5
LOG_LINES = 400  # of a long log, the report keeps this many from each end


@dataclass
class Step:
    """One command of a stage."""

    name: str
    command: list[str]
    settings: dict[str, str] = field(default_factory=dict)
    shown: bool = False  # its log is a result, and is printed
    outcome: str = "not run"
    seconds: float = 0
    log: str = ""

    def run(self, limit: float) -> None:
        start = time.monotonic()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"  # for its ninja
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PATH": path} | self.settings
        try:
            with tempfile.TemporaryFile("w+", errors="replace") as log:
                process = subprocess.Popen(
                    self.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
                )
                self.outcome = _wait(process, limit)
                log.seek(0)
                self.log = log.read()
        except FileNotFoundError:
            self.outcome = f"failed: {self.command[0]} is not on PATH"
        self.seconds = time.monotonic() - start

    def announcement(self) -> str:
        line = f"{self.name}: {self.outcome} ({self.seconds:.0f} s)"
        return f"{line}\n\n{self.log}" if self.shown else line

    def section(self) -> str:
        lines = self.log.splitlines()
        if len(lines) > 2 * LOG_LINES:
            lines[LOG_LINES:-LOG_LINES] = [f"[{len(lines) - 2 * LOG_LINES} lines left out]"]
        command = shlex.join([*(f"{key}={value}" for key, value in self.settings.items()), *self.command])
        return "\n".join([f"## {self.name}", "", "```", f"$ {command}", *lines, "```", ""])


def _wait(process: subprocess.Popen, limit: float) -> str:
    try:
        status = process.wait(limit)
        return f"failed with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "failed: out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
        process.wait()


def steps_of(stage: str, options: argparse.Namespace) -> list[Step]:
    device, cores = options.device, len(os.sched_getaffinity(0))
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=20", f"--backend={device}"]
    shared_cores = {"OMP_WAIT_POLICY": "passive"}
    if stage == "build":
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        return [Step(stage, command, {"FASTCTR_CUDA": "1"} if device == "cuda" else {})]
    if stage == "test":
        command = [*pytest, f"-n{min(max(cores // 2, 1), 8)}", "-rfEs", "tests/cuda", "tests/ops", "tests/nn"]
        return [Step(stage, command, shared_cores)]
    if stage == "bench":
        command = [sys.executable, "-m", "fastctr", "bench", f"--device={device}"]
        chosen = shlex.split(options.bench)
        return [Step(f"bench {name}", [*command, *own, *chosen], shown=True) for name, own in BENCHES.items()]
    sanitizer = [
        *("compute-sanitizer", "--tool", stage, "--error-exitcode", "99", "--print-limit", "20"),
        *("--target-processes", "all", "--kernel-name", "kns=fastctr", "--report-api-errors", "no"),
        *("--launch-timeout", "0"),
    ]
    command = [*(sanitizer if device == "cuda" else []), *pytest, f"-n{min(max(cores // 4, 1), 4)}"]
    # Inside a block of torch's caching allocator, an overrun would be in bounds.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if stage == "memcheck" else {}
    return [Step(stage, [*command, EVERY_KERNEL], shared_cores | uncached)]


def run_stage(steps: list[Step], limit: float) -> None:
    """Each step gets an equal share of the time that those before it have left."""
    for done, step in enumerate(steps):
        step.run(limit / (len(steps) - done))
        limit -= step.seconds
        print(step.announcement(), flush=True)


def summary(steps: list[Step], device: str) -> str:
    where = "the CPU, as a rehearsal with no sanitizer"
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        where = f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} multiprocessors)"
    rows = [f"| {step.name} | {step.outcome} | {step.seconds:.0f} |" for step in steps]
    heading = f"On {where}, with torch {torch.__version__} and Python {platform.python_version()}."
    return "\n".join(
        ["# gpu-check", "", heading, "", "| stage | outcome | seconds |", "|---|---|---|", *rows, ""]
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="the stages to run (default: all)")
    parser.add_argument(
        "--report", type=Path, default=ROOT / "build/gpu-check.md", help="default: build/gpu-check.md"
    )
    parser.add_argument(
        "--bench", default="--quick", help="options for the benchmark, as in --bench='--quick --no-compile'"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies the stages' time limits")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the commands"
    )
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in STAGES]:
        parser.error(f"a stage must be one of {', '.join(STAGES)}, got {unknown[0]!r}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} sees no GPU; `make cuda-check` checks the kernels without one"
        )
    return options


def main() -> None:
    options = parse_options()
    plan = {stage: steps_of(stage, options) for stage in STAGES if stage in (options.stages or STAGES)}
    steps = [step for stage in plan.values() for step in stage]
    options.report.parent.mkdir(parents=True, exist_ok=True)

    allowed, start = 0.0, time.monotonic()
    for phase, seconds in PHASES.items():
        allowed += seconds * options.patience  # time that a phase does not use goes to the next
        limit = allowed - (time.monotonic() - start)
        with ThreadPoolExecutor() as pool:
            for future in as_completed([pool.submit(run_stage, plan[s], limit) for s in phase if s in plan]):
                future.result()
                sections = [step.section() for step in steps if step.log]
                options.report.write_text("\n".join([summary(steps, options.device), *sections]))
        if "build" in plan and plan["build"][0].outcome != "passed":
            break

    failed = [step for step in steps if step.outcome != "passed"]
    for step in failed:
        if step.log and not step.shown:
            print(f"\nThe end of {step.name}:", *step.log.splitlines()[-25:], sep="\n")
    print(f"\n{summary(steps, options.device)}\nThe report is in {options.report}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
