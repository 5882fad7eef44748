"""Ways to see what a call did, beyond what it returned."""

import itertools
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.autograd import profiler

import fastctr


@contextmanager
def kernels_called():
    """A set that, after the block, holds the names of our dispatcher ops that ran in it."""
    names = set()
    with profiler.profile() as profile:
        yield names
    called = (event.name.partition("::") for event in profile.function_events)
    names.update(name for space, _, name in called if space == "fastctr")


def peak_bytes(function, device):
    """The most memory that `function` held at once. Scratch counts, bar the CPU's arrays up to 64 KB."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    with profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def run_python(code, launcher=(), **environment):
    """What `code` prints in a new interpreter that imports the same fastctr."""
    done = subprocess.run(
        [*launcher, sys.executable, "-c", code],
        cwd=Path(fastctr.__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
