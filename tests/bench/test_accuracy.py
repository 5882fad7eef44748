"""The plumbing of benchmarks/accuracy, on a file made here."""

import json

import pytest

from benchmarks.accuracy import ctr
from benchmarks.accuracy.__main__ import ENTRIES, RESULTS, main, select
from benchmarks.accuracy.entry import Entry, misses
from fastctr.training._classes import model_class
from fastctr.training._engine.config import read_config
from fastctr.training._engine.task import Job
from fastctr.training._tasks import task_class


def toy(name, target):
    options = {"model": "LR", "label": "clicked", "epochs": 2}
    return Entry(name, {"data": "toy/log.csv"}, options, {"auc": 0.9}, {"auc": target})


def test_results_are_merged_and_a_miss_fails(tmp_path, capsys):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/log.csv").write_text("clicked,colour\n" + "1,red\n0,blue\n" * 100)
    results = tmp_path / "results" / "accuracy.json"
    entries = [toy("toy/met", 1.0), toy("toy/missed", 1.5)]

    assert main([str(tmp_path), "--json", str(results), "--only", "met"], entries) == 0
    assert "MISSED" not in capsys.readouterr().out
    first = json.loads(results.read_text())
    assert list(first) == ["toy/met"]
    assert first["toy/met"]["options"] == entries[0].options
    assert first["toy/met"]["metrics"]["test"]["auc"] == 1
    assert first["toy/met"]["metrics"]["epochs"] == 2

    assert main([str(tmp_path), "--json", str(results), "--only", "missed"], entries) == 1
    assert "MISSED auc 1.5" in capsys.readouterr().out
    second = json.loads(results.read_text())
    assert list(second) == ["toy/met", "toy/missed"]
    assert second["toy/met"] == first["toy/met"]


def test_an_undefined_metric_is_a_miss():
    assert misses({"targets": {"auc": 0.5}, "metrics": {"test": {"auc": None}}}) == ["auc"]


@pytest.mark.parametrize(
    ("names", "picked"),
    [
        ([], ["a/FM", "a/FFM", "b/FM/0"]),
        (["fm"], ["a/FM", "b/FM/0"]),
        (["b", "A/ffm"], ["a/FFM", "b/FM/0"]),
    ],
)
def test_only_takes_whole_parts_of_names(names, picked):
    entries = [toy(name, 0) for name in ("a/FM", "a/FFM", "b/FM/0")]
    assert [entry.name for entry in select(entries, names)] == picked


@pytest.mark.parametrize(("only", "message"), [("toy", "log.csv"), ("to", "'to' is none of: toy/LR")])
def test_a_mistake_is_named_before_any_training(tmp_path, capsys, only, message):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path), "--json", str(tmp_path / "out.json"), "--only", only], [toy("toy/LR", 0)])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_names_are_distinct():
    assert len({entry.name.lower() for entry in ENTRIES}) == len(ENTRIES)


@pytest.mark.parametrize("entry", ctr.ENTRIES, ids=lambda entry: entry.name)
def test_settings_are_valid_and_are_those_of_the_results(entry):
    model, config = model_class(entry.options["model"]), read_config(entry.options.get("config"))
    task_class(model).check(Job(model, config, entry.files["data"], None, None))
    record = json.loads(RESULTS.read_text())[entry.name]
    assert (record["options"], record["targets"]) == (entry.options, entry.targets)
