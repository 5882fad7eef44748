"""Training a matching model from a file."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fastctr
from fastctr.data import read
from fastctr.training import evaluate, load
from fastctr.training._classes import model_class
from fastctr.training._commands import run
from fastctr.training._engine.config import read_config
from fastctr.training._engine.task import Job
from fastctr.training._tasks.matching.choices import ChoiceTable
from fastctr.training._tasks.matching.log import Log
from fastctr.training._tasks.matching.task import MatchingTask

from . import choices
from .choices import fit, rows, write

SMALL = {
    "GMF": {},
    "MLP": {"hidden": [32]},
    "NeuMF": {"mlp_embed_dim": 8, "hidden": [8]},
    "NNCF": {"embed_dim": 8, "neighbour_dim": 4, "channels": 2, "hidden": [16], "dropout": 0.1},
    "ONCF": {"embed_dim": 8},
    "ConvNCF": {"embed_dim": 8, "channels": 16},
    "TransRec": {},
    "LRML": {},
}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(run, "draw_curves", lambda *_: None)


@pytest.fixture
def log(tmp_path):
    return write(tmp_path / "log.csv", rows())


def weights(folder):
    return load(folder, device="cpu").model.state_dict()


def prepared(path, name="GMF", valid=None, test=None, **tables):
    """The task, the splits as text, and what was said."""
    config = read_config(tables, data={"user": "user", "item": "item"})
    job, folder, said = Job(model_class(name), config, path, valid, test), path.parent, []
    MatchingTask.check(job)
    MatchingTask.prepare(job, folder, said.append)
    log = Log.load(folder)
    users, items = [*log.users.names, "?"], [*log.items.names, "?"]
    splits = {k: " ".join(users[u] + items[i] for u, i in t.T.tolist()) for k, t in log.splits.items()}
    return MatchingTask(job, folder, torch.device("cpu")), splits, "\n".join(said)


def pairs(path, text):
    return write(path, text.split(), ("user", "item"))


@pytest.mark.parametrize("name", SMALL)
def test_every_model_learns_and_is_restored(name, log, tmp_path):
    out = tmp_path / "out"
    results = fit(log, out, name.lower(), model=SMALL[name], training={"epochs": 10 if name == "MLP" else 6})
    assert results["test"]["hr@10"] > 0.6  # by chance, 10 in 41
    assert json.loads((out / "metrics.json").read_text()) == results
    assert evaluate(out, write(tmp_path / "test.csv", rows()[-60:])) == results["test"]
    if name == "TransRec":
        assert evaluate(out, write(tmp_path / "valid.csv", rows()[-120:-60])) == results["valid"]
    assert {path.suffix for path in out.rglob("*.*")} == {".json", ".safetensors"}


def test_the_config_wins_over_a_models_own_defaults(log, tmp_path):
    base = MatchingTask.base_config(model_class("LRML"), None)
    assert read_config({"training": {"seed": 1}}, base).training.learning_rate == 0.005
    results = fit(log, tmp_path / "out", "LRML", training={"epochs": 1})
    assert results["history"][0]["learning_rate"] == 0.03
    assert not load(tmp_path / "out").model.share_relation


def test_the_last_items_are_held_out_in_file_order(tmp_path):
    data = pairs(tmp_path / "log.csv", "A1 B2 A2 C4 A3 B3 A2 A4 C1 C5 A1")
    _, splits, said = prepared(data)
    assert splits == {"train": "A1 B2 A2 C4 B3", "valid": "A3 C1", "test": "A4 C?", "read": ""}
    assert "2 rows repeat" in said
    assert "1 with an item that training never saw, counted as misses" in said


@pytest.mark.parametrize("order", [["item"], ["user", "item"]])
def test_a_file_that_is_sorted_by_item_is_held_out_at_random(order, tmp_path, caplog):
    random = np.random.default_rng(0)
    chosen = pd.DataFrame(
        [(u, i) for u in range(60) for i in random.choice(30, 8, replace=False)], columns=["user", "item"]
    )
    chosen.to_csv(tmp_path / "log.csv", index=False)
    prepared(tmp_path / "log.csv")
    assert not caplog.text
    chosen.sort_values(order).to_csv(tmp_path / "log.csv", index=False)
    log = prepared(tmp_path / "log.csv")[0]._log
    assert 10 < np.mean([int(log.items.names[n]) for n in log.splits["test"][1]]) < 19
    assert "sorted by item" in caplog.text


def test_an_ignored_column_of_zeros_and_ones_is_named(tmp_path, caplog):
    data = write(
        tmp_path / "log.csv", ["A105", "A214", "B211", "B302", "C313"], ("user", "item", "liked", "stars")
    )
    prepared(data)
    assert [record.message.partition(" is ")[0] for record in caplog.records] == ["the 0/1 column 'liked'"]


def test_times_are_ordered_to_the_nanosecond_across_zones(tmp_path):
    times = ["2024-01-01 13:00:00.000000002+01:00", "2024-01-01T12:00:00.000000001Z", "2024-01-01 14:00+03"]
    data = write(tmp_path / "log.csv", list(zip("AAA", "123", times, strict=True)), ("user", "item", "when"))
    table = read(data)
    config = read_config({"data": {"user": "user", "item": "item", "time": "when"}})
    assert ChoiceTable(table, config, table.layout).chosen(needs_time=True)[1].tolist() == ["3", "2", "1"]


def test_too_large_a_sample_is_refused_before_the_data_is_read(tmp_path):
    with pytest.raises(ValueError, match="samples at most 10,000 items"):
        fit(tmp_path / "absent.csv", tmp_path / "out", matching={"sample": 10**9})


def test_files_take_the_place_of_held_out_items(tmp_path):
    data, held = pairs(tmp_path / "log.csv", "A1 A2 B2 B3 B1 C3"), pairs(tmp_path / "held.csv", "A3 A1 D1 C9")
    task, splits, said = prepared(data, valid=held)
    assert splits == {"train": "A1 A2 B2 B3 B1 C3", "valid": "A3 A1 ?1 C?", "read": ""}
    assert "1 of users that training never saw, left out; 1 that are training pairs, left out" in said
    assert task.evaluate(task.build(), "valid")["hr@10"] == 0.5
    assert task.num_samples == 3  # B has no negative
    assert prepared(data, test=held)[1]["valid"] == "A2 B1"


@pytest.mark.parametrize(
    ("times", "matching"),
    [
        (["100", "9", "10", "-1"], {}),
        (["1e2", "9.25", "9.5", "0"], {}),
        ([str(1700000000 * 10**9 + n) for n in (3, 1, 2, 0)], {}),
        (["2", "1", "1", "0"], {}),
        (["2021-01-01", "2020-9-30", "2020-10-01", "1969/12/31"], {}),
        (["2020-01-01T11:00:00Z", "2020-01-01 12:00:00+03:00", "2020-01-01 10:00", "2020-01-01"], {}),
        (["01/01/21", "30/09/20", "01/10/20", "31/12/19"], {"time_format": "%d/%m/%y"}),
    ],
)
def test_times_order_the_rows(times, matching, tmp_path):
    data = write(tmp_path / "log.csv", [*zip("AAAABBBB", "12345671", times * 2, strict=True)])
    task, splits, _ = prepared(data, data={"time": "time", "test_fraction": 0}, matching=matching)
    assert [pair for pair in splits["train"].split() if pair[0] == "A"] == ["A4", "A2", "A3"]
    assert task.splits == ["valid"]


@pytest.mark.parametrize(
    ("cells", "matching", "message"),
    [
        ("A,1,1 A,2,soon", {}, "line 3: the time 'soon' is not a number"),
        ("A,1,1 A,2,", {}, "line 3: the time is empty"),
        ("A,1,1 ,2,3", {}, "line 3: the user is empty"),
        ("A,1,1/2/20", {}, "line 2: the time '1/2/20' is not a date .* time_format"),
        ("A,1,2020-01-02 A,2,2020-13-01", {}, "line 3: the time '2020-13-01' is not a date"),
        ("A,1,1/2/20", {"time_format": "%H:%M"}, "does not fit '%H:%M'"),
        ("A,1,1/2/20", {"time_format": "%Q"}, "time_format"),
        ("A,1,1", {"rating": "stars", "min_rating": 1}, "has no column 'stars'"),
        ("A,1,1 B,1,1", {}, "no negative"),
    ],
)
def test_bad_rows_are_named(cells, matching, message, tmp_path):
    data = write(tmp_path / "log.csv", [row.split(",") for row in cells.split()])
    with pytest.raises(ValueError, match=message):
        prepared(data, data={"time": "time"}, matching=matching)


def test_a_rating_picks_the_rows(tmp_path):
    data = write(tmp_path / "log.csv", ["A15", "A21", "B34", "B13"], ("user", "item", "stars"))
    assert prepared(data, matching={"rating": "stars", "min_rating": 3.5})[1]["train"] == "A1 B3"
    with pytest.raises(ValueError, match="no rows to learn from"):
        prepared(data, matching={"rating": "stars", "min_rating": 6})


@pytest.mark.parametrize(
    ("name", "tables", "message"),
    [
        ("GMF", {"data": {"label": "y"}}, "takes no label"),
        ("GMF", {"data": {"time": "user"}}, "a different column"),
        ("GMF", {"data": {"test_fraction": 0.2}}, "a fraction can only be 0"),
        ("GMF", {"training": {"online": True}}, "no online pass"),
        ("GMF", {"training": {"pretrain_epochs": 1}}, "no pre-training"),
        ("GMF", {"matching": {"neighbours": 9}}, "for NNCF"),
        ("GMF", {"matching": {"k": [5, 0]}}, "k must be at least 1"),
        ("GMF", {"matching": {"sample": 9}}, "k or more"),
        ("GMF", {"matching": {"rating": "stars"}}, "go together"),
        ("GMF", {"model": {"embed_din": 4}}, "did you mean embed_dim"),
        ("ConvNCF", {"model": {"embed_dim": 6}}, "power of two"),
        ("NeuMF", {"model": {"share_embeddings": True}, "training": {"pretrain_epochs": 1}}, "share_embed"),
    ],
)
def test_bad_settings_are_refused_before_reading(name, tables, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        prepared(tmp_path / "absent.csv", name, **tables)


def test_an_epoch_has_each_step_once_with_unseen_negatives(tmp_path):
    tables = {"data": {"valid_fraction": 0, "test_fraction": 0}, "matching": {"negatives": 50}}
    task, _, _ = prepared(pairs(tmp_path / "log.csv", "A0 B1 A2 B3 A1 C4"), "TransRec", **tables)
    batches = [vars(batch).values() for batch in task.batches(2, 5, 0, 1)]
    users, items, negatives, previous = map(torch.cat, zip(*batches, strict=True))
    assert sorted(torch.stack([users, previous, items], 1).tolist()) == [[0, 0, 2], [0, 2, 1], [1, 1, 3]]
    for user, drawn in zip(users.tolist(), negatives.tolist(), strict=True):
        assert set(drawn) == [{3, 4}, {0, 2, 4}][user]


def test_held_out_rows_reach_neither_the_weights_nor_the_neighbours(tmp_path):
    """Other held-out items, at other places in the file, give the same model."""
    changed = [(user, item if time < 6 else f"new{time}", time) for user, item, time in rows()]
    changed = changed[360:] + changed[:360]
    for name, data in (("a", rows()), ("b", changed)):
        options = {"model": SMALL["NNCF"], "matching": {"neighbour_method": "knn"}, "training": {"epochs": 1}}
        options["data"] = {"time": "time"}
        results = fit(write(tmp_path / f"{name}.csv", data), tmp_path / name, "NNCF", **options)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    assert results["test"] == {"hr@10": 0, "ndcg@10": 0}


def test_test_rows_do_not_reach_validation(tmp_path):
    others = [item for _, item, _ in rows()[:60]]
    changed = rows()[:-60] + [(f"u{n}", others[n - 1], 7) for n in range(60)]
    found = [
        fit(write(tmp_path / f"{n}.csv", data), tmp_path / str(n), matching={"sample": 20, "k": [5, 1]})
        for n, data in enumerate([rows(), changed])
    ]
    assert found[0]["history"] == found[1]["history"]
    assert found[0]["test"] != found[1]["test"]
    assert (found[0]["monitor"], list(found[0]["test"])) == ("ndcg@5", ["hr@5", "ndcg@5", "hr@1", "ndcg@1"])


def test_with_nothing_to_hold_out_the_metrics_are_undefined(tmp_path):
    data = write(tmp_path / "log.csv", random.Random(0).sample(rows(length=2), 100))
    assert fit(data, tmp_path / "out")["test"] == {"hr@10": None, "ndcg@10": None}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["TransRec", "LRML"])
def test_vectors_stay_in_the_unit_ball(name, sparse, log, tmp_path):
    fit(log, tmp_path / "out", name, model={"sparse": sparse}, training={"learning_rate": 0.5, "epochs": 1})
    state = weights(tmp_path / "out")
    for table in ["item", "user"] if name == "LRML" else ["item"]:
        assert state[f"{table}_embedding.weight"].norm(dim=1).max() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("name", "stages"), [("NeuMF", ["GMF", "MLP"]), ("ConvNCF", ["MF"])])
def test_pretraining_is_where_the_model_starts(name, stages, log, tmp_path, capsys):
    training = {"pretrain_epochs": 5, "epochs": 1, "optimizer": "sgd", "learning_rate": 1e-9}
    options = {"model": SMALL[name], "training": training, "matching": {"pretrain_learning_rate": 0.03}}
    fit(log, tmp_path / "out", name, quiet=False, **options)
    said = capsys.readouterr().err
    assert all(f"{stage} epoch 5" in said for stage in stages)
    trained = load(tmp_path / "out", device="cpu")
    vectors = torch.nn.functional.normalize(trained.model.item_embedding.weight)
    groups = torch.tensor([int(item[1]) for item in trained.items])
    assert (vectors @ vectors.T)[groups[:, None] == groups].mean() > 0.5  # 1/12 at the start


def test_peers_resume_to_the_same_weights(log, tmp_path, monkeypatch, capsys):
    options = {"model": SMALL["NNCF"], "pcrec": {}, "training": {"checkpoint_steps": 4}}
    whole, steps = fit(log, tmp_path / "whole", "NNCF", **options), iter(range(22))

    def interrupt(self, model):
        if next(steps, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(MatchingTask, "after_step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit(log, tmp_path / "cut", "NNCF", **options)
    assert fit(log, tmp_path / "cut", "NNCF", quiet=False, **options) == whole
    assert "resuming after 1 epochs and 4 batches" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.cpu_only
def test_two_ranks_match_one_process(log, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    environment = os.environ | {"PYTHONPATH": str(Path(fastctr.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    second = subprocess.Popen([sys.executable, choices.__file__, tmp_path], env=environment)
    try:
        fit(log, tmp_path / "one", **choices.SHARED)
        choices.fit_as_rank(0, tmp_path)
        assert second.wait(300) == 0
    finally:
        second.kill()
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"))


def test_a_rank_with_no_sample_gives_zero_gradients(tmp_path):
    data = pairs(tmp_path / "log.csv", "A0 A1 B2")
    prepared(data)
    for name, options in SMALL.items():
        config = read_config({"model": options, "matching": {"sample_l2": 0.1}})
        task = MatchingTask(Job(model_class(name), config, data, None, None), tmp_path, torch.device("cpu"))
        model = task.build()
        (0 * task.loss(model, next(task.batches(1, 0, 1, 2)))).backward()
        assert all(not parameter.grad.any() for parameter in model.parameters()), name
