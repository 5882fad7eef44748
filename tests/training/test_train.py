"""From a file to scores, for the CTR models."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import fastctr
from fastctr.training import evaluate, export, load, predict
from fastctr.training._commands import export as _export

from .clicks import fit, rows, weights, write

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A DeepFM with dropout, batch norm, a numeric and a dense column, in the folder `out`."""
    folder = tmp_path_factory.mktemp("run")
    for seed, name in enumerate(("train", "valid", "test")):
        write(folder / f"{name}.csv", [row | {"age": n % 7} for n, row in enumerate(rows(400, seed))])
    results = fit(
        folder / "train.csv",
        folder / "out",
        "DeepFM",
        valid=folder / "valid.csv",
        test=folder / "test.csv",
        model={"dropout": 0.2, "batch_norm": True},
        features={"numeric": ["price"], "dense": ["age"]},
        training={"epochs": 30, "patience": 2},
    )
    return folder, results


def test_a_run_learns_stops_early_and_keeps_its_best_epoch(run):
    folder, results = run
    assert results["test"]["auc"] > 0.9
    assert len(results["history"]) == results["best_epoch"] + 2 < 30
    assert results["valid"] == min(
        (epoch["valid"] for epoch in results["history"]), key=lambda m: m["log_loss"]
    )
    assert json.loads((folder / "out/metrics.json").read_text()) == results
    assert evaluate(folder / "out", folder / "test.csv") == results["test"]


def test_the_folder_holds_only_json_safetensors_and_the_plot(run):
    out = run[0] / "out"
    assert {path.name for path in out.iterdir()} == {"model", "metrics.json", "curves.png"}
    assert {path.suffix for path in (out / "model").rglob("*.*")} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in out.rglob("*.*")}) == 1
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_scores_follow_the_rows_whatever_the_columns_order(run, tmp_path):
    trained, frame = load(run[0] / "out"), pd.read_csv(run[0] / "test.csv")
    scores = predict(run[0] / "out", run[0] / "test.csv", out=tmp_path / "scores.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "scores.csv")["score"], scores, rtol=1e-8)
    assert np.mean((scores - frame["click"]) ** 2) ** 0.5 == pytest.approx(run[1]["test"]["rmse"])
    np.testing.assert_allclose(
        trained.predict(frame.drop(columns="click").iloc[::-1, ::-1]), scores[::-1], 1e-5
    )
    np.testing.assert_allclose(trained.predict(frame[:1]), scores[:1], 1e-5)
    assert trained.predict(frame[:0]).shape == (0,)


def test_unseen_values_share_the_unknown_id_and_are_counted(run, caplog):
    frame = pd.DataFrame({"user": ["new", "newer", "u0"], "item": "i0", "price": 5, "age": 1})
    scores = predict(run[0] / "out", frame)
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0] != pytest.approx(scores[2])
    assert caplog.messages == ["unknown values: 2 in user"]


def test_the_onnx_graph_gives_the_scores_of_predict_at_any_batch(run, tmp_path, monkeypatch):
    trained, path = load(run[0] / "out"), export(run[0] / "out", tmp_path / "served.onnx")
    inputs, scores = trained.inputs(run[0] / "test.csv"), trained.predict(run[0] / "test.csv")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for size in (1, 400):
        (found,) = session.run(["score"], {name: array[:size] for name, array in inputs.items()})
        np.testing.assert_allclose(found, scores[:size], atol=1e-5)

    def write_another_models(trained, staged):
        staged.write_bytes(path.read_bytes())
        trained.model.linear.bias.data += 0.1

    monkeypatch.setattr(_export, "_write", write_another_models)
    with pytest.raises(ArithmeticError, match="onnxruntime's scores differ"):
        export(run[0] / "out", tmp_path / "wrong.onnx")
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_of_format_1_gives_the_scores_that_it_gave_when_written():
    """Never regenerate it: it stands for the folders that users hold."""
    expected = pd.read_csv(FORMAT_1 / "scores.csv")["score"]
    np.testing.assert_allclose(predict(FORMAT_1, FORMAT_1 / "rows.csv"), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["DCN", "AFM"])
def test_raw_numbers_in_the_millions_train(name, clicks, tmp_path):
    write(clicks, [row | {"price": row["price"] * 1e7, "click": int(row["price"] > 5)} for row in rows()])
    model = {"hidden": [8]} if name == "DCN" else {}
    results = fit(clicks, tmp_path / "out", name, model=model, features={"numeric": ["price"]})
    assert results["test"]["auc"] > 0.9


def test_ids_that_a_float_would_confuse_stay_distinct(clicks, tmp_path):
    ids = ["16777216", "16777217", "10000000000000000000", "10000000000000000001", "007", "7"]
    write(clicks, [{"id": ids[n % 6], "click": n % 2} for n in range(300)])
    assert fit(clicks, tmp_path / "out", "LR")["test"]["auc"] == 1


def test_a_dataframe_trains_as_its_file_does_and_the_seed_matters(clicks, tmp_path):
    results = fit(clicks, tmp_path / "file")
    assert fit(pd.read_csv(clicks), tmp_path / "frame") == results
    assert fit(clicks, tmp_path / "seed", training={"seed": 1})["test"] != results["test"]


def test_regression(clicks, tmp_path):
    write(clicks, [row | {"click": int(row["user"][1]) - 1.5} for row in rows()])
    results = fit(clicks, tmp_path / "out", "LR", data={"regression": True}, training={"epochs": 20})
    assert (results["monitor"], list(results["test"])) == ("rmse", ["pearson", "rmse", "baseline_rmse"])
    assert results["test"]["rmse"] < 0.2
    assert predict(tmp_path / "out", clicks).max() == pytest.approx(3.5, abs=0.4)


def test_an_online_pass_holds_out_the_last_rows_and_reports_what_is_undefined(tmp_path, capsys):
    path = write(tmp_path / "log.csv", rows(320) + [row | {"click": 1} for row in rows(80, 1)])
    results = fit(path, tmp_path / "out", quiet=False, training={"online": True, "epochs": 1})
    assert [point["rows"] for point in results["online_history"]] == [64, 128, 192, 256, 320]
    assert results["online"]["log_loss"] == pytest.approx(results["history"][0]["loss"])
    assert results["test"]["auc"] is None
    assert "valid auc undefined" in capsys.readouterr().err


def test_pretraining_starts_the_model_from_a_trained_fm(clicks, tmp_path, monkeypatch):
    started, init = [], fastctr.models.DNN.init_from_fm
    monkeypatch.setattr(fastctr.models.DNN, "init_from_fm", lambda *pair: (init(*pair), started.append(pair)))
    fit(clicks, tmp_path / "fm", model={"embed_dim": 4}, training={"epochs": 3})
    fit(clicks, tmp_path / "dnn", "DNN", training={"pretrain_epochs": 3, "epochs": 1})
    ((model, fm),) = started
    torch.testing.assert_close(fm.cpu().state_dict(), weights(tmp_path / "fm"))
    torch.testing.assert_close(model.cpu().state_dict(), weights(tmp_path / "dnn"))
