"""Weights, a split by time, down-sampled negatives, GAUC, and columns kept beside the scores."""

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from fastctr.training import evaluate, export, load, predict, train

from .clicks import weights

pytestmark = pytest.mark.usefixtures("clicks")


def log(count=2000, rates=(0.1, 0.6), seed=0):
    random = np.random.default_rng(seed)
    site = random.integers(4, size=count)
    label = (random.random(count) < np.take(rates, site % 2)).astype(int)
    users = [f"u{n}" for n in random.integers(8, size=count)]
    return pd.DataFrame({"label": label, "site": [f"s{n}" for n in site], "user": users})


def fit(data, model="lr", **options):
    return train(data, model=model, quiet=True, device="cpu", **{"epochs": 3} | options)


def test_weights_shape_the_loss_and_the_metrics_and_are_no_feature():
    rows = log().assign(w=lambda x: np.where(x.label == 1, 4, 1))
    results = fit(rows, weight="w", test=rows, epochs=6, config={"training": {"learning_rate": 0.05}})
    assert [field.name for field in load(results).encoder.fields] == ["site", "user"]
    scores = predict(results, rows.drop(columns="w"))
    for site, rate in (("s0", 0.4 / 1.3), ("s1", 2.4 / 2.8)):
        assert scores[rows.site == site].mean() == pytest.approx(rate, abs=0.06)
    assert results["test"]["log_loss"] == pytest.approx(log_loss(rows.label, scores, sample_weight=rows.w))
    assert evaluate(results, rows) == pytest.approx(results["test"])


def test_the_unit_of_the_weights_does_not_matter():
    plain, scaled = fit(log()), fit(log().assign(w=1000), weight="w")
    torch.testing.assert_close(weights(scaled.folder), weights(plain.folder))
    assert scaled["test"] == pytest.approx(plain["test"])


def test_rows_of_no_weight_teach_nothing():
    rows = log().assign(w=np.arange(2000) % 2, y=lambda x: np.where(x.w, x.label * 3.0, 1000))
    results = fit(rows.drop(columns="label"), label="y", weight="w", config={"data": {"regression": True}})
    assert predict(results, rows).mean() == pytest.approx(3 * rows.label.mean(), rel=0.15)


def test_later_rows_without_the_weights_count_once_each(caplog):
    results = fit(log().assign(w=lambda x: 1 + x.label), weight="w", group="user", test=log())
    assert "has no weight column 'w', so each of its rows counts once" in caplog.text
    expected = log_loss(log().label, predict(results, log()))
    assert results["test"]["log_loss"] == evaluate(results, log())["log_loss"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="no column 'w'"):
        evaluate(results, log(), weight="w")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("-1", "line 9: the weight '-1' in column 'w' is negative"),
        ("", "line 9: the weight in column 'w' is empty"),
        ("NaN", "line 9: the weight 'NaN' in column 'w' is not a finite number"),
        ("inf", "line 9: the weight 'inf' in column 'w' is not a finite number"),
    ],
)
def test_a_bad_weight_is_named_with_its_line(cell, message, tmp_path):
    log(100).assign(w=["1"] * 7 + [cell] + ["2"] * 92).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(ValueError, match=message):
        fit(tmp_path / "log.csv", weight="w", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "wieght"}, "no column 'wieght'. Did you mean 'weight'"),
        ({"weight": "zero"}, "every weight in column 'zero' is 0"),
        ({"weight": "label"}, "both the label and the weight"),
        ({"weight": "weight", "config": {"features": {"crosses": [["site", "weight"]]}}}, "never a feature"),
        ({"group": "usr"}, "no column 'usr'. Did you mean 'user'"),
        ({"time": "site"}, "row 1: the time 's3' is not a date"),
        ({"time": "at"}, "no column 'at'"),
        ({"model": "gmf", "user": "user", "item": "site", "weight": "weight"}, "are for CTR models"),
    ],
)
def test_a_column_that_cannot_play_its_role_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(log(100).assign(weight=1, zero=0), **options)


def test_gauc_is_the_auc_within_groups_by_their_rows():
    rows = pd.concat([log(), pd.DataFrame({"label": 1, "site": "s0", "user": ["lone"] * 50})])
    results = fit(rows, group="user", test=rows, config={"training": {"monitor": "gauc"}})
    groups = [group for _, group in rows.assign(score=predict(results, rows)).groupby("user")][1:]
    expected = np.average([roc_auc_score(x.label, x.score) for x in groups], weights=list(map(len, groups)))
    assert results["test"]["gauc"] == evaluate(results, rows)["gauc"] == pytest.approx(expected)
    assert results["monitor"] == "gauc"
    assert "user" in [field.name for field in load(results).encoder.fields]


@pytest.mark.parametrize("form", ["seconds", "iso", "day first"])
@pytest.mark.parametrize("online", [False, True])
def test_the_latest_rows_are_held_out_in_whatever_order_they_come(form, online, tmp_path):
    hours = pd.date_range("2024-01-25", periods=500, freq="h")
    times = {"seconds": range(-100, 400), "iso": hours, "day first": hours.strftime("%d/%m/%Y %H:%M")}[form]
    rows = log(500).assign(at=times)
    config = {"features": {"ignore": ["at"], "day_first": True}, "training": {"online": online}}
    shuffled = rows.sample(frac=1, random_state=0)
    shuffled[:200].to_csv(tmp_path / "a.csv", index=False)
    shuffled[200:].to_parquet(tmp_path / "b.parquet")
    results = fit([tmp_path / "a.csv", tmp_path / "b.parquet"], time="at", config=config, epochs=1)
    assert results["valid"] == pytest.approx(evaluate(results, rows[400:450]))
    assert results["test"] == pytest.approx(evaluate(results, rows[450:]))
    if online:
        assert results["online"] == fit(rows, config=config, epochs=1)["online"]


def test_down_sampled_negatives_give_the_scores_and_metrics_of_all_rows(capsys):
    full = log(60_000, (0.01, 0.05))
    kept = full[(full.label == 1) | (np.random.default_rng(1).random(len(full)) < 0.1)]
    config = {"data": {"negative_rate": 0.1}, "training": {"learning_rate": 0.02}}
    results = fit(kept, config=config)
    scores = predict(results, full)
    assert [scores[full.site == site].mean() for site in ("s0", "s1")] == pytest.approx(
        [0.01, 0.05], rel=0.25
    )
    assert results["valid"]["calibration"] == pytest.approx(1, abs=0.2)
    assert results["valid"]["log_loss"] == pytest.approx(evaluate(results, full)["log_loss"], rel=0.15)
    (served,) = onnxruntime.InferenceSession(export(results)).run(None, load(results).inputs(full[:50]))
    np.testing.assert_allclose(served, scores[:50], rtol=1e-4)

    both = train(kept, model="lr", valid=kept, test=full, config=config, epochs=3)
    assert [both[split]["calibration"] for split in ("valid", "test")] == pytest.approx([1, 1], abs=0.1)
    said = capsys.readouterr().err
    assert "valid: by their rate of clicks, these rows are down-sampled too" in said
    assert "test: by their rate of clicks, these rows are not down-sampled" in said


def test_a_held_out_file_that_may_or_may_not_be_down_sampled_is_asked_about():
    train_rows, valid = log(rates=(0.5, 0.5)), log(rates=(1 / 3, 1 / 3))
    with pytest.raises(ValueError, match=r"set \[data\] valid_negative_rate to 0.25, or to 1"):
        fit(train_rows, valid=valid, config={"data": {"negative_rate": 0.25}})
    for rate, calibration in ((1, 0.2 * 3), (0.25, 0.2 * 9)):
        results = fit(
            train_rows, valid=valid, config={"data": {"negative_rate": 0.25, "valid_negative_rate": rate}}
        )
        assert results["valid"]["calibration"] == pytest.approx(calibration, rel=0.15)


def test_a_weight_or_a_group_that_is_given_by_position_is_kept_by_name():
    rows = log().assign(w=lambda x: (1 + x.label) * 5e307)
    results = fit(rows, weight="3", group="2", test=rows.iloc[:, ::-1])
    assert results["test"] == evaluate(results, rows.iloc[:, ::-1])
    assert results["test"] == evaluate(results, rows, weight="w", group="user")


def test_a_regression_keeps_the_digits_of_a_label_far_from_zero(tmp_path):
    rows = log().assign(label=lambda x: 1.7e9 + (x.site == "s0") * 10.0)
    results = fit(rows, epochs=30, config={"data": {"regression": True}})
    predict(results, rows, out=tmp_path / "scores.csv")
    assert np.abs(pd.read_csv(tmp_path / "scores.csv").score - rows.label).max() < 1
    assert results["test"]["rmse"] == pytest.approx(evaluate(results, rows)["rmse"], abs=0.1)


@pytest.fixture(scope="module")
def model():
    return fit(log(200), epochs=1)


REQUESTS = pd.DataFrame(
    {
        "number": [2**62 + 1, 7, 7],
        "code": ["007", "=1+1", None],
        "at": pd.to_datetime(["2024-01-01 10:00"] * 3, utc=True),
        "site": ["s0", "s1", "s0"],
        "user": "u1",
    }
)


@pytest.mark.parametrize("source", ["pandas", "polars", "parquet"])
def test_kept_columns_have_their_own_types_in_parquet(source, model, tmp_path):
    REQUESTS[:1].to_parquet(tmp_path / "1.parquet")
    REQUESTS[1:].iloc[:, ::-1].to_parquet(tmp_path / "2.parquet")
    data = {"pandas": REQUESTS, "polars": pl.from_pandas(REQUESTS), "parquet": tmp_path / "?.parquet"}[source]
    scores = predict(model, data, out=tmp_path / "scores.parquet", keep=["number", "code", "AT", "site"])
    expected = REQUESTS.drop(columns="user").assign(score=scores)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "scores.parquet"), expected)


def test_kept_text_stays_as_written_and_is_no_formula(model, tmp_path):
    (tmp_path / "new.csv").write_text("id,site,user\n007,s0,u1\n,,\n=1+1,s1,u1\n12.0,s0,u1\n")
    for name in ("scores.csv", "scores.parquet"):
        predict(model, tmp_path / "new.csv", out=tmp_path / name, keep="id")
    cells = [line.split(",")[0] for line in (tmp_path / "scores.csv").read_text().splitlines()]
    assert cells == ["id", "007", "", "'=1+1", "12.0"]
    assert pd.read_parquet(tmp_path / "scores.parquet")["id"].tolist() == ["007", "", "=1+1", "12.0"]


@pytest.mark.parametrize(
    ("keep", "message"), [("numbr", "no column 'numbr'. Did you mean 'number'"), ("score", "cannot be kept")]
)
def test_a_column_that_cannot_be_kept_leaves_the_old_scores(keep, message, model, tmp_path):
    (tmp_path / "scores.csv").write_text("old")
    with pytest.raises(ValueError, match=message):
        predict(model, REQUESTS.assign(score=1), out=tmp_path / "scores.csv", keep=[keep])
    assert (tmp_path / "scores.csv").read_text() == "old"
    with pytest.raises(ValueError, match="needs out"):
        predict(model, REQUESTS, keep=["number"])
