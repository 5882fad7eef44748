"""With only the label named, a run gives a good model."""

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from fastctr import models
from fastctr.models.ctr._model import CTRModel
from fastctr.training import evaluate, export, load, predict, train
from fastctr.training._tasks.ctr import task as _ctr

from .clicks import weights

CTR_MODELS = [name for name in models.__all__ if issubclass(getattr(models, name), CTRModel)]


def clicks(count, rates=(0.1, 0.6), seed=0):
    """The rate of clicks depends on the site alone."""
    random = np.random.default_rng(seed)
    site = random.integers(6, size=count)
    label = random.random(count) < np.take(rates, site % 2)
    return pd.DataFrame({"label": label, "site": site, "device": random.choice(["p", "q"], count)})


def fit(data, out, model="lr", **options):
    return train(data, model=model, out=out, quiet=True, device="cpu", **options)


def with_what_it_needs(name, rows):
    """The rows and the config. DIN needs a history, and ESMM a conversion."""
    if name == "DIN":
        return rows.assign(seen="p|q"), {"features": {"sequence": {"seen": "device"}}}
    if name == "ESMM":
        return rows.assign(buy=rows.label & (rows.device == "p")), {"data": {"label": ["label", "buy"]}}
    return rows, {}


@pytest.mark.parametrize("name", CTR_MODELS)
def test_every_recipe_beats_the_constant_on_a_small_file(name, tmp_path):
    rows, config = with_what_it_needs(name, clicks(3000))
    results = fit(rows, tmp_path, name, epochs=3, config=config)
    assert results["monitor"] == "log_loss"
    test = results["test"]["label"] if name == "ESMM" else results["test"]
    assert test["log_loss"] < test["baseline_log_loss"] - 0.03


# test_several_labels.py does this for ESMM, for each label.
@pytest.mark.parametrize("name", [name for name in CTR_MODELS if name != "ESMM"])
def test_every_model_starts_at_the_base_rate_and_can_be_constant(name, tmp_path, caplog):
    rows, config = with_what_it_needs(name, clicks(400, (0.02, 0.3)))
    contrary = rows.assign(site=rows.site + 1)
    config |= {"data": {"test_fraction": 0}}
    results = fit(rows, tmp_path, name, valid=contrary, epochs=1, config=config)
    assert results["history"][0]["valid"]["calibration"] == pytest.approx(1, abs=0.5)
    assert results["valid"]["log_loss"] <= results["valid"]["baseline_log_loss"] + 1e-6
    if results["best_epoch"] == 0:
        assert predict(tmp_path, rows) == pytest.approx(np.full(400, rows.label.mean()), rel=1e-4)
        assert "no epoch beat a constant" in caplog.text


def test_a_model_that_loses_to_a_constant_is_not_kept(tmp_path):
    rows = clicks(1000)
    results = fit(rows, tmp_path, valid=rows.assign(label=~rows.label))
    assert results["best_epoch"] == 0
    assert results["valid"]["log_loss"] == pytest.approx(results["valid"]["baseline_log_loss"])


def test_rare_clicks_get_their_true_probability(tmp_path):
    rows = clicks(20_000, (0.002, 0.02))
    results = fit(rows, tmp_path, epochs=2)
    assert evaluate(tmp_path, rows)["calibration"] == pytest.approx(1, abs=0.15)
    assert len(results["calibration_curve"]) == 10


def test_a_regression_far_from_zero_is_served_in_its_own_unit(tmp_path):
    x = np.random.default_rng(0).normal(size=2000)
    rows = pd.DataFrame({"label": 2e5 + 2e4 * x, "x": x})
    results = fit(rows, tmp_path, epochs=20, config={"data": {"regression": True}})
    assert results["test"]["rmse"] < 0.2 * results["test"]["baseline_rmse"]
    assert results["history"][-1]["loss"] ** 0.5 == pytest.approx(results["valid"]["rmse"], rel=0.5)
    (scores,) = onnxruntime.InferenceSession(export(tmp_path)).run(None, load(tmp_path).inputs(rows))
    np.testing.assert_allclose(scores, predict(tmp_path, rows), rtol=1e-5)


def test_the_unknown_id_is_trained_where_every_value_is_common(tmp_path):
    for rate, trained in ((None, True), (0, False)):
        fit(clicks(2000), tmp_path / str(rate), epochs=1, config={"training": {"unknown_rate": rate}})
        assert bool(weights(tmp_path / str(rate))["linear.table.weight"][0]) == trained


def test_large_tables_and_files_get_sparse_updates_and_more_validations(tmp_path, monkeypatch):
    fit(clicks(1000), tmp_path / "dense", "fm", epochs=1)
    monkeypatch.setattr(_ctr, "LARGE_TABLE", 5)
    fit(clicks(1000), tmp_path / "sparse", "fm", epochs=1)
    assert [load(tmp_path / name).model.embedding.sparse for name in ("dense", "sparse")] == [False, True]
    torch.testing.assert_close(weights(tmp_path / "dense"), weights(tmp_path / "sparse"))
    monkeypatch.setattr(_ctr, "_ROWS_PER_VALIDATION", 200)
    assert [record["epoch"] for record in fit(clicks(1000), tmp_path / "a", epochs=1)["history"]] == [
        0.25,
        0.5,
        0.75,
        1,
    ]


def test_a_later_list_keeps_all_its_values(tmp_path):
    rows = clicks(600)
    fit(rows.assign(site=[f"s{n}|s{n + 2}" for n in rows.site]), tmp_path, "fm", epochs=3)
    later = {"site": ["s0|s1|s2|s3", "s3|s2|s1|s0", "s0|s1"], "device": "p"}
    trained, scores = load(tmp_path), predict(tmp_path, later)
    assert scores[0] == pytest.approx(scores[1], abs=1e-7) != scores[2]
    inputs = {name: torch.from_numpy(array) for name, array in trained.inputs(later).items()}
    np.testing.assert_allclose(trained.model(**inputs).sigmoid().detach(), scores, rtol=1e-5)


@pytest.mark.parametrize("regression", [False, True])
def test_a_column_that_gives_the_label_away_is_named(regression, tmp_path, caplog):
    rows = clicks(1000)
    spent = rows.label * np.random.default_rng(0).uniform(9, 10, 1000)
    rows = rows.assign(outcome=rows.label.map({True: "won", False: "lost"}), spent=spent)
    fit(rows.astype({"label": int}), tmp_path, epochs=1, config={"data": {"regression": regression}})
    assert [record.message.partition(" alone")[0] for record in caplog.records] == [
        "the column 'outcome'",
        "the column 'spent'",
    ]


def test_every_kind_of_source_trains_and_is_known_again(tmp_path, capsys):
    rows = clicks(300)
    (tmp_path / "log").mkdir()
    rows[:100].to_csv(tmp_path / "log/1.csv", index=False)
    rows[100:].to_parquet(tmp_path / "log/2.parquet")
    expected = fit(rows, tmp_path / "frame", epochs=1)
    sources = [tmp_path / "log", pl.from_pandas(rows), rows.to_dict("list"), rows.to_dict("records")]
    for n, source in enumerate(sources):
        assert (
            fit(source, tmp_path / str(n), epochs=1) == fit(source, tmp_path / str(n), epochs=1) == expected
        )
        with pytest.raises(ValueError, match="differs in the training data"):
            fit(rows[1:].to_dict("list"), tmp_path / str(n), epochs=1)
    assert fit(pa.table(rows).to_reader(), tmp_path / "stream", epochs=1) == expected
    with pytest.raises(ValueError, match="is the data"):
        predict(tmp_path / "frame", tmp_path / "log", out=tmp_path / "log/1.csv")


def test_what_cannot_be_trained_is_refused(tmp_path):
    with pytest.raises(ValueError, match="the same in every training row"):
        fit(clicks(100, (0, 0)), tmp_path)
    with pytest.raises(ValueError, match=r"the model takes .* GB"):
        fit(
            clicks(100),
            tmp_path,
            "fm",
            config={"features": {"hashed": {"site": 2**31 - 1}}, "model": {"embed_dim": 4096}},
        )
