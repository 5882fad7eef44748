"""Histories, from a file to a served model."""

import random

import numpy as np
import onnxruntime
import pytest
import torch

from fastctr import Field, models
from fastctr.data import Encoder, Features, read
from fastctr.training import export, load, predict, train

from .clicks import write

SEQUENCE = {"sequence": {"history": "item"}, "min_count": 1}


def rows(count=3000, items=12, seed=0):
    """A click is on an item that the history has."""
    draw, found = random.Random(seed), []
    for _ in range(count):
        history = draw.sample(range(items), draw.randrange(5))
        item = draw.choice(history) if history and draw.random() < 0.5 else draw.randrange(items)
        cell = "|".join(f"i{n}" for n in history)
        found.append({"item": f"i{item}", "history": cell, "click": int(item in history)})
    return found


def fit(source, out, model="DIN", **options):
    config = {"features": SEQUENCE | {"max_slots": 6}, "training": {"epochs": 6, "learning_rate": 0.01}}
    return train(source, model=model, out=out, label="click", config=config, quiet=True, **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    return root / "model", fit(write(root / "log.csv", rows()), root / "model")


def encoded(cells, tmp_path, items=None, **features):
    items = items or ["a"] * len(cells)
    table = read({"item": items, "history": cells, "label": [n % 2 for n in range(len(cells))]})
    encoder = Encoder.fit(table, features=Features(**SEQUENCE | features))
    return encoder, next(encoder.encode(table, tmp_path / "rows").batches(100))


def test_a_history_keeps_its_last_values_in_order_with_the_candidates_ids(tmp_path):
    cells = ["a|b|c|d", "d|a|a", "", "b"]
    encoder, batch = encoded(cells, tmp_path, list("abcd"), max_slots=3)
    assert encoder.fields[1] == Field("history", encoder.fields[0].size, 3, sequence_of="item")
    a, b, c, d = batch.ids[:, 0].tolist()
    assert batch.ids[:, 1:].tolist() == [[b, c, d], [d, a, a], [0, 0, 0], [b, 0, 0]]
    expected = torch.tensor([[1 / 3] * 3, [1 / 3] * 3, [0, 0, 0], [1, 0, 0]])
    torch.testing.assert_close(batch.values[:, 1:], expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["7^8", "8"],
        ["7,8", "8"],
        ["7 8", "8"],
        ["[7, 8]", "[8]"],
        ["7||8|", " 8 "],
        [[7, 8], [8]],
        [["7", "8"], ["8"]],
    ],
)
def test_the_usual_spellings_of_a_list_agree(cells, tmp_path):
    _, batch = encoded(cells, tmp_path, [7, 8], max_slots=2)
    seven, eight = batch.ids[:, 0].tolist()
    assert batch.ids[:, 1:].tolist() == [[seven, eight], [eight, 0]]


def test_an_item_that_only_histories_have_gets_an_id(tmp_path):
    _, batch = encoded(["x|y", "y"], tmp_path, max_slots=2)
    assert len({0, *batch.ids[0].tolist()}) == 4


@pytest.mark.parametrize(
    ("features", "text"),
    [
        ({"sequence": {"history": "itme"}}, "itme"),
        ({"sequence": {"history": "history"}}, "history"),
        ({"sequence": {"history": "label"}}, "label"),
        ({"numeric": ["item"]}, "item"),
        ({"sequence": ["history"]}, "a candidate column for each"),
    ],
)
def test_a_wrong_candidate_is_named(features, text, tmp_path):
    with pytest.raises(ValueError, match=text):
        encoded(["a", "b"], tmp_path, **features)


@pytest.mark.parametrize("name", ["DNN", "FM", "FFM"])
def test_other_models_take_the_mean_of_the_candidates_embeddings(name):
    fields = [Field("item", 5), Field("history", 5, 3, sequence_of="item")]
    model = getattr(models, name)(fields, init_std=1).eval()
    (table,) = [table for table in model.embedding_parameters() if table.shape[1] > 1]
    table.data[4] = (table[1] + table[2]) / 2
    assert len(table) == 5
    both = model(torch.tensor([[3, 1, 2, 0]]), torch.tensor([[1, 0.5, 0.5, 0]]))
    torch.testing.assert_close(both, model(torch.tensor([[3, 4, 0, 0]]), torch.tensor([[1.0, 1, 0, 0]])))


def test_din_learns_what_the_history_holds(run):
    assert run[1]["test"]["auc"] > 0.98


def test_a_score_depends_on_neither_the_other_rows_nor_the_form_of_the_request(run, tmp_path):
    cells = ["i1|i2", "", "i9|i8|i7|i6|i5|i4|i3|i2|i1", "new|i2"]
    together = predict(run[0], write(tmp_path / "rows.csv", [{"item": "i2", "history": c} for c in cells]))
    trained = load(run[0])
    alone = [trained.predict({"item": "i2", "history": cell})[0] for cell in cells]
    np.testing.assert_allclose(together, alone, rtol=1e-4)
    shared = trained.predict({"item": ["i2", "i1", "i3"], "history": ["i1", "i2"]})
    np.testing.assert_allclose(shared[0], together[0], rtol=1e-4)
    assert shared[1] > 0.5 > shared[2]


def test_the_onnx_graph_gives_the_same_scores(run, tmp_path):
    export(run[0], tmp_path / "din.onnx")
    request = {"item": ["i2", "i2", "i3"], "history": ["i1|i2", "", "i4"]}
    trained = load(run[0])
    (found,) = onnxruntime.InferenceSession(tmp_path / "din.onnx").run(None, trained.inputs(request))
    np.testing.assert_allclose(found, trained.predict(request), rtol=1e-3)


def test_a_warm_start_learns_new_items_of_histories(run, tmp_path):
    metrics = fit(write(tmp_path / "log.csv", rows(items=15, seed=1)), tmp_path / "next", init=run[0])
    assert load(tmp_path / "next").model.embedding.num_embeddings == 16
    assert metrics["test"]["auc"] > 0.98


def test_din_with_no_sequence_says_how_to_name_one(tmp_path):
    with pytest.raises(ValueError, match=r"\[features\] sequence = "):
        train(write(tmp_path / "log.csv", rows(100)), model="DIN", label="click", quiet=True)
