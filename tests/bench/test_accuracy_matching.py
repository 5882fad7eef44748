"""The matching entries of benchmarks/accuracy agree with their recorded results."""

import json

import pytest

from benchmarks.accuracy import matching
from benchmarks.accuracy.__main__ import RESULTS
from fastctr.training._classes import model_class
from fastctr.training._engine.config import read_config
from fastctr.training._engine.task import Job
from fastctr.training._tasks import task_class


@pytest.mark.parametrize("entry", matching.ENTRIES, ids=lambda entry: entry.name)
def test_settings_are_valid_and_are_those_of_the_results(entry):
    model, columns = model_class(entry.options["model"]), {k: entry.options[k] for k in ("user", "item")}
    task_class(model).check(Job(model, read_config(entry.options["config"], data=columns), None, None, None))
    record = json.loads(RESULTS.read_text())[entry.name]
    assert (record["options"], record["targets"]) == (entry.options, entry.targets)


def test_the_targets_follow_gmf():
    measured = json.loads(RESULTS.read_text())["ml-100k/GMF"]["metrics"]["test"]["hr@10"]
    assert round(measured, 4) == matching.GMF_HIT_RATE
