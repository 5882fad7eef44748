"""Going on from an earlier model."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fastctr import models
from fastctr.models.blocks import CTRModel
from fastctr.training import evaluate, load, predict, train
from fastctr.training._commands import load as load_module

from .clicks import fit, rows, weights
from .own_models import OfBlocks, Plain, TableForEachField
from .test_folder import interrupt, same

pytestmark = pytest.mark.usefixtures("clicks")
# These two need other columns. test_sequences.py and test_several_labels.py have their warm starts.
CTR_MODELS = [
    name
    for name in models.__all__
    if issubclass(getattr(models, name), CTRModel) and name not in ("DIN", "ESMM")
]
STILL = {"epochs": 1, "learning_rate": 1e-30, "min_delta": 1.0}


def day(number, count=400):
    """Each day has two users and an item that the day before had not."""
    found = pd.DataFrame(rows(count, seed=number))
    user, item = (found[name].str[1:].astype(int) for name in ("user", "item"))
    return found.assign(
        user=[f"u{n + 6 * number * (n < 2)}" for n in user],
        item=[f"i{n + 4 * number * (n < 1)}" for n in item],
        count=np.arange(count) % 40 + 10 * number,
        tags=[f"t{n}|t{n + number + 1}" for n in item],
    )


def first_day(out, model="FM", **tables):
    return fit(
        day(0), out, model, **{"training": {"epochs": 4, "batch_size": 16, "learning_rate": 0.01}} | tables
    )


@pytest.mark.parametrize("kind", [*CTR_MODELS, OfBlocks, Plain, TableForEachField])
def test_it_starts_with_the_earlier_scores_of_every_row(kind, tmp_path):
    options = {"crosses": [["user", "item"]]} if kind == "WideDeep" else {}
    options |= (
        {"hidden": [8]} if "hidden" in getattr(models, str(kind), CTRModel).__init__.__annotations__ else {}
    )
    no_validation = {"valid_fraction": 0}
    fit(day(0), tmp_path / "one", kind, model=options, data=no_validation, training={"epochs": 1})
    results = fit(day(1), tmp_path / "two", kind, init=tmp_path / "one", model=options, training=STILL)
    before, after = (load(tmp_path / name, model=kind) for name in ("one", "two"))
    assert after.encoder.fields[0].size == before.encoder.fields[0].size + 2
    assert results["valid"] == results["start"]
    assert np.ptp(before.predict(day(1))) > 0
    for number in (0, 1, 2):
        np.testing.assert_allclose(after.predict(day(number)), before.predict(day(number)), rtol=1e-4)


def test_new_values_are_learned_and_absent_ones_are_kept(tmp_path):
    first_day(tmp_path / "one")
    saved = weights(tmp_path / "one")
    results = train(
        day(1, 2000), model="fm", init=tmp_path / "one", out=tmp_path / "two", epochs=5, quiet=True
    )
    assert results["valid"]["log_loss"] < results["start"]["log_loss"] - 0.1
    assert results["test"]["auc"] > 0.9
    assert same(weights(tmp_path / "one"), saved)
    before, after = load(tmp_path / "one"), load(tmp_path / "two")
    for name, array in before.inputs(day(0)).items():
        np.testing.assert_array_equal(after.inputs(day(0))[name], array)
    gone = before.inputs(day(0).assign(user="u0"))["ids"][0, 0]
    assert torch.equal(after.model.embedding.weight[gone], before.model.embedding.weight[gone])


def test_a_regression_keeps_the_scale_of_its_label(tmp_path):
    def priced(number):
        return day(number).assign(click=lambda x: 1000 + 50 * x.price + 500 * number)

    fit(priced(0), tmp_path / "one", data={"regression": True})
    fit(priced(1), tmp_path / "two", init=tmp_path / "one", training=STILL)
    np.testing.assert_allclose(predict(tmp_path / "two", day(0)), predict(tmp_path / "one", day(0)))


def test_after_a_constant_the_weights_start_afresh(tmp_path, capsys):
    contrary = day(0).assign(click=lambda x: 1 - x.click)
    assert first_day(tmp_path, valid=contrary)["best_epoch"] == 0
    results = fit(day(1), tmp_path, init=tmp_path, quiet=False, training={"epochs": 9})
    assert "is a constant, so the weights start afresh" in capsys.readouterr().err
    assert results["test"]["auc"] > 0.8


def test_a_day_that_only_harms_keeps_the_earlier_weights(tmp_path, caplog):
    first_day(tmp_path)
    expected = predict(tmp_path, day(0))
    for count in (400, 300):
        results = fit(
            day(0, count).assign(click=lambda x: 1 - x.click), tmp_path, init=tmp_path, valid=day(0)
        )
        assert results["best_epoch"] == 0
        np.testing.assert_allclose(predict(tmp_path, day(0)), expected, rtol=1e-6)
    assert "no epoch beat the earlier model" in caplog.text


@pytest.mark.cpu_only
def test_in_place_a_kill_at_any_rename_loses_nothing_and_no_day_is_learned_twice(tmp_path, monkeypatch):
    out, moments, replace = tmp_path / "out", [], os.replace
    first_day(out)
    earlier = weights(out)

    def copy_then_replace(source, target):  # The copy is what a kill at this moment would leave.
        moments.append(shutil.copytree(out, tmp_path / f"moment{len(moments)}"))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_replace)
        results = fit(day(1), out, init=out)
    later = weights(out)
    assert len(moments) > 8
    for moment in [*moments, out]:
        found = load(moment).model.state_dict()
        assert same(found, earlier) or same(found, later)
        assert fit(day(1), moment, init=moment) == results
        assert same(weights(moment), later)


def test_a_day_that_was_learned_is_learned_again_only_on_request(tmp_path):
    first_day(tmp_path)
    for number in (1, 2):
        fit(day(number), tmp_path, init=tmp_path)
    for number, epochs in ((1, 2), (2, 3)):
        with pytest.raises(ValueError, match="has learned from these rows already"):
            fit(day(number), tmp_path, init=tmp_path, training={"epochs": epochs})
    assert len(fit(day(1), tmp_path, init=tmp_path, overwrite=True, training={"epochs": 1})["history"]) == 1


def test_a_run_is_tied_to_the_model_that_it_started_from(tmp_path, monkeypatch):
    one, two = tmp_path / "one", tmp_path / "two"
    first_day(one)
    interrupt(monkeypatch, 1, day(1), two, init=one)
    fit(day(2), one, init=one)
    with pytest.raises(ValueError, match="unfinished run that differs in the warm start"):
        fit(day(1), two, init=one)


def test_a_load_that_meets_the_swap_gives_the_new_model(tmp_path, monkeypatch):
    first_day(tmp_path)
    seeded = load_module.seeded

    def swap_first(*arguments):  # after the files were checked, and before they are read
        monkeypatch.setattr(load_module, "seeded", seeded)
        fit(day(1), tmp_path, init=tmp_path)
        return seeded(*arguments)

    monkeypatch.setattr(load_module, "seeded", swap_first)
    assert "start" in load(tmp_path).results


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("format_1", "format_1/rows.csv"),
        ("format_2/regression", "format_2/regression.csv"),
        ("format_2/sparse", "format_2/sparse.libfm"),
    ],
)
def test_a_folder_of_an_earlier_format_can_be_gone_on_from(folder, name, tmp_path):
    folder, data = (Path(__file__).parent / each for each in (folder, name))
    model = type(load(folder).model)
    config = {"training": STILL, "features": {"min_count": 10**6}}
    results = train(data, model=model, init=folder, out=tmp_path, valid=data, config=config, quiet=True)
    assert results["start"]["rmse"] == pytest.approx(evaluate(folder, data)["rmse"])
    np.testing.assert_allclose(predict(tmp_path, data), predict(folder, data), rtol=1e-5)


def test_columns_may_come_in_another_order_and_with_ones_that_have_a_role(tmp_path):
    first_day(tmp_path / "one")
    expected = fit(day(1), tmp_path / "a", init=tmp_path / "one", data={"split": "ordered"})
    untidy = day(1).iloc[:, ::-1].rename(columns=str.upper).assign(at=range(400), note="x")
    tables = {"data": {"time": "at"}, "features": {"ignore": ["note"]}}
    assert fit(untidy, tmp_path / "b", init=tmp_path / "one", **tables) == expected


@pytest.mark.parametrize(
    ("change", "model", "tables", "message"),
    [
        (None, "DeepFM", {}, "holds another model: FM, and not DeepFM"),
        (None, "GMF", {}, "holds another model: FM, and not GMF"),
        (None, "FM", {"model": {"embed_dim": 3}}, r"has \[model\] embed_dim = 10, and a warm start cannot"),
        (None, "FM", {"features": {"categorical": ["price"]}}, r"\[features\] categorical = \[\]"),
        (None, "FM", {"features": {"ignore": ["price"]}}, "'price' is a feature of the model"),
        (None, "FM", {"data": {"weight": "price"}}, "'price' is a feature of the model"),
        (None, "FM", {"data": {"label": "count"}}, "predicts 'click', and not 'count'"),
        (None, "FM", {"data": {"regression": True}}, r"\[data\] regression = False"),
        (lambda x: x.drop(columns="item"), "FM", {}, "other columns than the model .* lacks 'item'"),
        (lambda x: x.assign(city="Oslo"), "FM", {}, "other columns than the model .* cannot take 'city'"),
        (
            lambda x: x.assign(price="free"),
            "FM",
            {},
            "row 1: 'free' in column 'price' is not a finite number",
        ),
    ],
)
def test_what_does_not_fit_is_named_and_the_model_stays(change, model, tables, message, tmp_path):
    first_day(tmp_path / "out")
    files = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    with pytest.raises(ValueError, match=message):
        fit((change or pd.DataFrame)(day(1)), tmp_path / "out", model, init=tmp_path / "out", **tables)
    assert {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")} == files


@pytest.mark.parametrize(
    ("data", "message"),
    [({"weight": "w"}, "give the rate of these rows too"), ({"negative_rate": 0.5}, "cannot take 'w'")],
)
def test_weights_and_sampling_are_not_forgotten_in_silence(data, message, tmp_path):
    both = {"weight": "w", "negative_rate": 0.5}
    fit(day(0).assign(w=2), tmp_path, data=both)
    with pytest.raises(ValueError, match=message):
        fit(day(1).assign(w=2), tmp_path, init=tmp_path, data=data)
    assert "test" in fit(day(1).assign(w=2), tmp_path, init=tmp_path, data=both)


class Backwards(Plain):
    def forward(self, ids, values, dense):
        return self.table(len(self.table.weight) - 1 - ids - self.offsets).mean((1, 2))


class Padded(Plain):
    def __init__(self, fields):
        super().__init__(fields)
        self.table = nn.Embedding(len(self.table.weight) + 1, 4)


@pytest.mark.parametrize(
    ("kind", "message"),
    [(Backwards, "cannot tell which rows"), (Padded, "cannot grow table.weight of Padded")],
)
def test_tables_of_an_unknown_layout_are_refused(kind, message, tmp_path):
    fit(day(0), tmp_path, kind, data={"valid_fraction": 0})
    with pytest.raises(ValueError, match=message):
        fit(day(1), tmp_path, kind, init=tmp_path)
