"""Several labels, through train, evaluate, predict and export."""

import csv
import random

import numpy as np
import onnxruntime
import pytest
import torch

from fastctr import cli, models
from fastctr.models.blocks import Criterion
from fastctr.training import evaluate, export, load, predict, train

from . import clicks

LABELS = ["click", "buy"]


def rows(count=1500, seed=0):
    """Clicks on the item i0 mostly convert."""
    draw = random.Random(seed)
    return [
        row | {"buy": int(row["click"] and draw.random() < (0.9 if row["item"] == "i0" else 0.05))}
        for row in clicks.rows(count, seed)
    ]


def fit(source, out=None, model="MMoE", label=LABELS, config=(), **options):
    config = {"model": clicks.SMALL, "training": {"epochs": 6, "learning_rate": 0.03}} | dict(config)
    return train(source, model=model, out=out, label=label, config=config, quiet=True, **options)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return clicks.write(tmp_path_factory.mktemp("labels") / "log.csv", rows())


@pytest.fixture(scope="module", params=["MMoE", "ESMM"])
def run(request, log):
    folder = log.with_name(request.param)
    return folder, fit(log, folder, request.param, test=log, group="user")


def test_each_label_is_learned_and_judged_by_itself(run, log):
    folder, metrics = run
    scores = predict(folder, log)
    assert scores.shape == (1500, 2)
    for column, name in zip(scores.T, LABELS, strict=True):
        own, truth = metrics["test"][name], np.array([row[name] for row in rows()])
        assert own["auc"] > 0.85
        assert own["log_loss"] == pytest.approx(-np.log(np.where(truth, column, 1 - column)).mean())
        assert evaluate(folder, log)[name] == pytest.approx(own)


def test_no_label_is_a_feature(run):
    assert [field.name for field in load(run[0]).model.fields] == ["user", "item", "price"]


def test_a_file_of_scores_has_a_column_for_each_label(run, log, tmp_path):
    scores = predict(run[0], log, out=tmp_path / "scores.csv", keep=["user"])
    with open(tmp_path / "scores.csv") as file:
        head, first, *_ = csv.reader(file)
    assert head == ["user", "score_click", "score_buy"]
    assert list(map(float, first[1:])) == pytest.approx(scores[0])


def test_requests_and_the_onnx_graph_agree(run, tmp_path):
    export(run[0], tmp_path / "model.onnx")
    trained, request = load(run[0]), {"user": "u0", "item": ["i0", "i1", "i2"], "price": 5.0}
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, trained.inputs(request))
    assert found.shape == (3, 2)
    np.testing.assert_allclose(found, trained.predict(request), rtol=1e-4)


def test_a_warm_start_keeps_the_labels(run, log, tmp_path):
    name = run[0].name
    assert list(train(log, model=name, init=run[0], epochs=1, quiet=True)["test"]) == LABELS
    with pytest.raises(ValueError, match="predicts"):
        train(log, model=name, init=run[0], label=LABELS[::-1], quiet=True)


@pytest.mark.parametrize("model", ["MMoE", "ESMM"])
def test_each_label_starts_at_its_own_rate(model, log):
    slow = {"epochs": 1, "learning_rate": 1e-9, "table_learning_rate": 1e-9}
    metrics = fit(log, model=model, valid=log, test=log, config={"training": slow})["test"]
    assert [own["calibration"] for own in metrics.values()] == pytest.approx([1, 1], abs=0.02)


def test_regression_scales_each_label_by_itself():
    price = np.random.default_rng(0).normal(size=1000)
    data = {"price": price, "cents": 1e6 + 1e4 * price, "share": -1e-3 * price}
    metrics = fit(data, label=["cents", "share"], config={"data": {"regression": True}})["test"]
    assert metrics["cents"]["rmse"] < 3e3
    assert metrics["share"]["rmse"] < 3e-4


def test_one_label_can_choose_the_epoch(log):
    metrics = fit(log, config={"training": {"epochs": 3, "monitor": "buy.auc"}})
    assert metrics["valid"]["buy"]["auc"] == max(point["valid"]["buy"]["auc"] for point in metrics["history"])


@pytest.mark.parametrize(
    "words",
    ["LOG --label click buy", "LOG --label click --label buy", "--label click --label buy LOG"],
)
def test_the_command_line(words, log, tmp_path, capsys):
    arguments = [str(log) if word == "LOG" else word for word in words.split()]
    assert (
        cli.main(["train", "--model", "esmm", "--epochs", "1", "--out", str(tmp_path / "m"), *arguments]) == 0
    )
    assert "[buy] auc" in capsys.readouterr().out


def test_esmm_refuses_a_conversion_with_no_click(tmp_path):
    spoiled = rows(200)
    spoiled[40] |= {"click": 0, "buy": 1}
    with pytest.raises(ValueError, match=r"(line 42|row 41).*'buy' is 1 where 'click' is 0"):
        fit(clicks.write(tmp_path / "log.csv", spoiled), model="ESMM")
    with pytest.raises(ValueError, match="a conversion without a click"):
        models.ESMM([3]).loss_with(Criterion(torch.tensor([[0.0, 1.0]])), torch.zeros(1, 1).long())


def test_esmm_keeps_its_digits_at_extreme_odds():
    model = models.ESMM([1], hidden=(), init_std=0)
    for click, given_click, both in [(-200.0, -200.0, -400.0), (200.0, 300.0, 200.0)]:
        for head, bias in zip(model.heads, (click, given_click), strict=True):
            head.bias.data.fill_(bias)
        assert model(torch.zeros(1, 1).long()).tolist() == [[click, both]]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"model": "DeepFM"}, "DeepFM predicts one label, got 2"),
        ({"model": "ESMM", "label": "click"}, "ESMM predicts 2 labels"),
        ({"label": ["click", "click"]}, "different columns"),
        ({"label": ["click", "by"]}, "'by'"),
        ({"weight": "buy"}, "both the label and the weight"),
        ({"config": {"data": {"negative_rate": 0.5}}}, "negative_rate needs one label"),
        ({"config": {"training": {"monitor": "sale.auc"}}}, "no label 'sale'"),
    ],
)
def test_mistakes_are_named(options, text, log):
    with pytest.raises(ValueError, match=text):
        fit(log, **options)
