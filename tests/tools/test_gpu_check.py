"""A step of gpu-check passes only if its command does, and keeps its log whatever happens."""

import sys
from argparse import Namespace

import pytest

from tools.gpu_check import Step, run_stage, steps_of


@pytest.mark.parametrize(("status", "outcome"), [(0, "passed"), (3, "failed with status 3")])
def test_outcome(status, outcome):
    code = f"import os, sys; print(os.environ['WORD'].upper(), file=sys.stderr); sys.exit({status})"
    step = Step("step", [sys.executable, "-c", code], {"WORD": "hello"})
    step.run(60)
    assert step.outcome == outcome
    assert "HELLO" in step.section()


def test_a_step_that_hangs_is_stopped():
    step = Step("step", [sys.executable, "-c", "import signal; signal.pause()"])
    step.run(0.1)
    assert step.outcome == "failed: out of time"


def test_a_missing_tool_is_named():
    step = Step("step", ["no-such-sanitizer"])
    step.run(60)
    assert step.outcome == "failed: no-such-sanitizer is not on PATH"


@pytest.mark.parametrize(("stage", "shown"), [("bench", True), ("test", False)])
def test_the_benchmark_alone_prints_its_log(stage, shown):
    for step in steps_of(stage, Namespace(device="cuda", bench="--quick")):
        step.log = "a table"
        assert ("a table" in step.announcement()) is shown


def test_the_benchmark_times_float32_with_and_without_tf32():
    steps = steps_of("bench", Namespace(device="cuda", bench="--compile"))
    assert ["--no-tf32" in step.command for step in steps if "--dtype=float32" in step.command] == [
        True,
        False,
    ]
    assert {step.command[-1] for step in steps} == {"--compile"}  # the last of two switches holds


def test_a_quick_step_leaves_its_time_to_the_others(monkeypatch):
    limits = []
    monkeypatch.setattr(Step, "run", lambda step, limit: limits.append(limit))
    run_stage([Step("step", [], seconds=seconds) for seconds in (10, 30, 0)], 90)
    assert limits == [30, 40, 50]
