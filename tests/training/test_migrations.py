"""Folders as each format was first written. Never regenerate them: they stand for those that users hold."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastctr.models import LRML
from fastctr.training import load, predict, train
from fastctr.training._commands import run
from fastctr.training._store.migrations import job_from_format_1
from fastctr.training._tasks import task_class

from .own_models import OfBlocks

CTR, MORE = Path(__file__).with_name("format_1"), Path(__file__).with_name("format_1_more")
SMALL = {"embed_dim": 2, "memory_size": 2}


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    monkeypatch.setattr(run, "draw_curves", lambda path, results: None)


def train_lrml(out, **tables):
    """With no tables, the call that wrote `MORE / "matching"`."""
    config = {
        name: table for name, table in ({"model": SMALL, "pcrec": {}} | tables).items() if table is not None
    }
    columns = {"user": "user", "item": "item"}
    return train(MORE / "choices.csv", model="LRML", out=out, epochs=1, config=config, **columns)


def train_lr(out, **keywords):
    """With no keywords, the call that was stopped and left `MORE / "unfinished_run"`."""
    return train(MORE / "clicks.csv", model="LR", out=out, label="click", epochs=2, **keywords)


def test_a_matching_model_keeps_its_scores():
    expected = pd.read_csv(MORE / "matching/scores.csv")["score"]
    np.testing.assert_allclose(predict(MORE / "matching", MORE / "choices.csv"), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"training": {"seed": 0, "learning_rate": 0.005}},
        {"model": SMALL | {"share_relation": False}, "pcrec": {"bins": 10}},
    ],
)
def test_the_same_call_finds_its_model_whatever_the_defaults_are_now(tables, tmp_path, monkeypatch, capsys):
    out = shutil.copytree(MORE / "matching", tmp_path / "out")
    saved = (out / "model/model.json").read_text()
    monkeypatch.setattr(
        task_class(LRML), "base_config", lambda *_: {"training": {"learning_rate": 1, "l2": 1}}
    )
    assert train_lrml(out, **tables) == json.loads(saved)["metrics"]
    assert "already holds" in capsys.readouterr().err
    assert (out / "model/model.json").read_text() == saved


@pytest.mark.parametrize(
    ("tables", "changed"),
    [
        ({"training": {"learning_rate": 0.001}}, r"\[training\] learning_rate"),
        ({"model": SMALL | {"share_relation": True}}, r"\[model\] share_relation"),
        ({"model": {"embed_dim": 2}}, r"\[model\] memory_size"),
        ({"pcrec": None}, r"\[pcrec\]"),
    ],
)
def test_another_call_differs_in_just_what_it_changed(tables, changed, tmp_path):
    with pytest.raises(ValueError, match=f"differs in {changed}: "):
        train_lrml(shutil.copytree(MORE / "matching", tmp_path / "out"), **tables)


def test_a_default_is_that_of_the_jobs_own_model():
    job = json.loads((CTR / "model/model.json").read_text())["job"]
    for model, rate, kept in [("FM", 0.001, False), ("FM", 0.005, True), ("GMF", 0.001, True)]:
        found = job_from_format_1(job | {"the model": model, "[training] learning_rate": rate}, ())
        assert ("[training] learning_rate" in found) == kept


def test_an_unfinished_run_starts_afresh_and_says_so(tmp_path, capsys):
    out = tmp_path / "out"
    shutil.copytree(MORE / "unfinished_run", out / ".unfinished/run")
    with pytest.raises(ValueError, match=r"unfinished run that differs in \[training\] seed: "):
        train_lr(out, seed=1)
    results = train_lr(out)
    said = capsys.readouterr().err
    assert "starting afresh, since an earlier release began" in said
    assert "resuming" not in said
    assert results == train_lr(tmp_path / "new")
    assert not (out / ".unfinished").exists()


def edits(value, depth):
    """Copies of JSON with one key missing, or with one value of another type."""
    if depth and isinstance(value, dict):
        for key, inner in value.items():
            yield {other: value[other] for other in value if other != key}
            yield value | {key: "text" if isinstance(inner, dict) else {"a": 1}}
            yield from (value | {key: edited} for edited in edits(inner, depth - 1))
    elif depth and isinstance(value, list):
        for n, inner in enumerate(value):
            for edited in [[None], *edits(inner, depth - 1)]:
                yield [*value[:n], edited, *value[n + 1 :]]


@pytest.mark.parametrize(
    ("folder", "data", "name"),
    [
        *((CTR, CTR / "rows.csv", name) for name in ("model.json", "ctr.json", "encoder/encoder.json")),
        *(
            (MORE / "matching", MORE / "choices.csv", name)
            for name in ("model.json", "matching.json", "ids.json")
        ),
    ],
)
def test_an_edit_is_named_as_damage_or_changes_no_score(folder, data, name, tmp_path):
    out = shutil.copytree(folder, tmp_path / "out")
    path, expected, complaints = out / "model" / name, predict(out, data), []
    for edited in [[], None, *edits(json.loads(path.read_text()), 3)]:
        path.write_text(json.dumps(edited))
        try:
            trained = load(out)
        except ValueError as error:
            complaints.append(str(error))
        else:
            np.testing.assert_array_equal(trained.predict(data), expected)
    assert len(complaints) > 5
    assert [text for text in complaints if not text.startswith(f"{path} is damaged: ")] == []


@pytest.mark.parametrize("name", ["model.json", "ids.json", "pairs.safetensors", "weights.safetensors"])
def test_a_short_or_missing_file_is_damage_that_overwrite_gets_past(name, tmp_path):
    out = shutil.copytree(MORE / "matching", tmp_path / "out")
    path = out / "model" / name
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=f"{name} is damaged.*--overwrite"):
        train_lrml(out)
    train_lr(shutil.copytree(out, tmp_path / "copy"), overwrite=True)
    path.unlink()
    with pytest.raises(ValueError, match=f"{name} is damaged: the file is missing"):
        load(out)


@pytest.mark.parametrize("rows", ["regression.csv", "sparse.libfm", "matching.csv"])
def test_a_folder_of_format_2_keeps_its_scores(rows):
    data = CTR.with_name("format_2") / rows
    expected = pd.read_csv(data.with_suffix("") / "scores.csv")["score"]
    np.testing.assert_allclose(predict(data.with_suffix(""), data), expected, rtol=1e-5)


@pytest.mark.parametrize(("name", "kind"), [("warm", None), ("own", OfBlocks)])
def test_a_folder_of_format_3_keeps_its_scores(name, kind):
    root = CTR.with_name("format_3")
    expected = pd.read_csv(root / name / "scores.csv")["score"]
    for data in (root / "rows.csv", pd.read_csv(root / "rows.csv")):
        np.testing.assert_allclose(predict(root / name, data, model=kind), expected, rtol=1e-5)
