"""Using the folder of a matching model."""

import csv
import io
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fastctr.cli import main
from fastctr.training import evaluate, export, load, predict, recommend, train
from fastctr.training._commands import run

from .choices import fit, rows, write

ODD = [("007", 'a "b", c', 0), ("7", "g0i0", 0), ("12345678901234567890", "é", 0)]


def frame(rows):
    return pd.DataFrame([row[:2] for row in rows], columns=["user", "item"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("matching")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "draw_curves", lambda *_: None)
        for name in ("GMF", "TransRec"):
            fit(frame(rows() + ODD), root / name, name, training={"epochs": 4})
    return root


@pytest.mark.parametrize("name", ["GMF", "TransRec"])
def test_recommendations_are_the_best_predictions_among_the_unseen(name, folders):
    trained = load(folders / name)
    scores = dict(zip(trained.items, trained.predict(frame([("u5", i) for i in trained.items])), strict=True))
    ranked = sorted(scores, key=scores.get, reverse=True)
    unseen = [item for item in ranked if ("u5", item) not in {row[:2] for row in rows()}]
    (found,) = trained.recommend("u5", 5)
    assert found == ("u5", unseen[:5], pytest.approx([scores[item] for item in unseen[:5]], abs=1e-5))
    assert trained.recommend(["u5"], 10**9)[0].items == unseen
    assert trained.recommend("u5", 7, include_seen=True)[0].items == ranked[:7]
    assert [each.user for each in trained.recommend(k=1)] == trained.users
    assert trained.recommend([]) == []


def test_ids_are_text(folders):
    trained = load(folders / "GMF")
    assert trained.users[-3:] == [row[0] for row in ODD]
    seven, padded = trained.recommend([7, "007"], 100)
    assert set(seven.items) ^ set(padded.items) == {'a "b", c', "g0i0"}


def test_ids_come_back_as_they_came_and_are_found_in_any_spelling(tmp_path):
    items = ["12.0", "TRUE", "e\u0301", "2024-01-01T00:00:00Z", "[1, 2]"]
    chosen = pd.DataFrame(
        [(f"{u}.0", items[(u + n) % 5]) for u in range(5) for n in range(4)], columns=["user", "item"]
    )
    fit(chosen, tmp_path, training={"epochs": 1})
    trained = load(tmp_path)
    assert trained.users[0] == "0.0"
    assert sorted(trained.items) == sorted(items)
    assert [found[:2] for found in trained.recommend([0, " 1.00"])] == [
        ("0", items[4:]),
        (" 1.00", items[:1]),
    ]


def test_all_that_a_user_rated_is_left_out(tmp_path):
    rated = [(f"u{u}", f"i{(u + n) % 9}", 1 + 4 * (n < 4)) for u in range(9) for n in range(7)]
    rated += [("grumpy", f"i{n}", 1) for n in range(6)]
    ratings = {"rating": "stars", "min_rating": 4}
    fit(
        pd.DataFrame(rated, columns=["user", "item", "stars"]),
        tmp_path,
        matching=ratings,
        training={"epochs": 1},
    )
    first, grumpy = recommend(tmp_path, ["u0", "grumpy"], 3)
    assert (sorted(first.items), sorted(grumpy.items)) == (["i7", "i8"], ["i6", "i7", "i8"])
    assert len(recommend(tmp_path, "u0", 9, include_seen=True)[0].items) == 9


def test_an_unknown_user_gets_the_most_popular_items(folders, caplog):
    _, stranger = recommend(folders / "GMF", ["u1", "nobody"], 3)
    counts = frame(rows(length=6) + ODD).item.value_counts()
    assert counts[stranger.items].tolist() == counts.tolist()[:3]
    assert all(map(math.isnan, stranger.scores))
    assert "1 of 2 users, such as 'nobody'" in caplog.text


def test_transrec_follows_the_previous_item(folders, caplog):
    trained = load(folders / "TransRec", device="cpu")
    users, item = torch.tensor([trained.users.index("u0")]), trained.items.index("g2i3")
    known, cold = trained.recommend(["u0", "nobody"], 3, previous=["g2i3"] * 2)
    for found, who in ((known, users), (cold, None)):
        items = torch.tensor([[trained.items.index(name) for name in found.items]])
        assert found.scores == pytest.approx(trained.model(who, items, torch.tensor([item]))[0].tolist())
        assert len(found.items) == 3
        assert "g2i3" not in found.items
    assert not caplog.text
    assert trained.recommend("u0", previous="novelty") == trained.recommend("u0")
    assert "1 of the previous items" in caplog.text
    last = rows()[-60][1]
    assert trained.recommend("u0", previous=last) == trained.recommend("u0")


def test_predict_marks_and_counts_what_training_never_saw(folders, caplog, tmp_path):
    data = write(
        tmp_path / "rows.csv", [("g0i1", "u0"), ("g0i1", "x"), ("y", "u0"), ("", "u1")], ("item", "user")
    )
    scores = predict(folders / "TransRec", data, out=tmp_path / "scores.csv")
    assert np.isnan(scores).tolist() == [False, True, True, True]
    assert (tmp_path / "scores.csv").read_text().split()[2:] == ["nan"] * 3
    assert "3 of 4 rows get the score nan: training never saw the user of 1 and the item of 2" in caplog.text
    assert np.isnan(predict(folders / "GMF", frame([("x", "y")]))).tolist() == [True]


def test_evaluate_never_counts_a_training_pair(folders, caplog):
    assert evaluate(folders / "GMF", frame(rows(length=6))) == {"hr@10": None, "ndcg@10": None}
    assert "360 that are training pairs" in caplog.text


def test_bad_requests_are_refused(folders, tmp_path):
    data = write(tmp_path / "users.csv", rows())
    for name, arguments, message in (
        ("GMF", {"k": 0}, "k must be"),
        ("GMF", {"users": "u1", "previous": "g0i0"}, "only TransRec"),
        ("TransRec", {"users": ["u1", "u2"], "previous": "g0i0"}, "each of the 2 users"),
        ("GMF", {"users": "u1", "data": data}, "not both"),
        ("GMF", {"data": data, "out": data}, "is the data"),
    ):
        with pytest.raises(ValueError, match=message):
            recommend(folders / name, **arguments)
    with pytest.raises(TypeError, match="text or integers"):
        recommend(folders / "GMF", [1.5])
    with pytest.raises(ValueError, match="--user and --item"):
        train(data, model="GMF", out=tmp_path / "out")
    with pytest.raises(ValueError, match="a CTR model"):
        recommend(Path(__file__).with_name("format_1"))


def test_the_commands(folders, tmp_path, capsys):
    data, out = write(tmp_path / "log.csv", rows()), tmp_path / "out"
    columns = ["--user", "user", "--item", "item", "--time", "time"]
    assert main(["train", str(data), "--model", "neumf", *columns, "--epochs", "1", "--out", str(out)]) == 0
    assert "test: hr@10" in capsys.readouterr().out
    assert (out / "curves.png").exists()

    assert main(["recommend", str(out), str(data), "-k", "2", "--out", str(tmp_path / "best.csv")]) == 0
    best = pd.read_csv(tmp_path / "best.csv")
    assert best.user.tolist() == [f"u{n // 2}" for n in range(120)]
    assert best.score.to_numpy() == pytest.approx(predict(out, best), abs=1e-5)

    assert main(["recommend", str(folders / "GMF"), "--user", "7", "u1", "-k", "100"]) == 0
    table = list(csv.reader(io.StringIO(capsys.readouterr().out)))
    assert table[0] == ["user", "rank", "item", "score"]
    assert [row[:3] for row in table[1:]] == [
        [user, str(rank), item]
        for user, items, _ in recommend(folders / "GMF", ["7", "u1"], 100)
        for rank, item in enumerate(items, 1)
    ]


def test_the_onnx_graph_scores_as_predict_does(folders, tmp_path):
    import onnxruntime

    session = onnxruntime.InferenceSession(export(folders / "TransRec", tmp_path / "model.onnx"))
    trained = load(folders / "TransRec")
    names = {"users": "u0", "items": "g1i1", "previous": rows()[-60][1]}
    ids = {
        k: np.array([(trained.users if k == "users" else trained.items).index(v)]) for k, v in names.items()
    }
    assert session.run(None, ids)[0] == pytest.approx(trained.predict(frame([("u0", "g1i1")])), abs=1e-5)


def test_a_position_names_a_column_of_the_training_file(tmp_path):
    pairs = [(n % 7, n % 5) for n in range(20)]
    log = write(tmp_path / "log.csv", pairs, ("u", "i"))
    train(log, model="GMF", out=tmp_path / "out", user="0", item="1", epochs=1, quiet=True)
    swapped = write(tmp_path / "swapped.csv", [pair[::-1] for pair in pairs], ("i", "u"))
    np.testing.assert_array_equal(predict(tmp_path / "out", swapped), predict(tmp_path / "out", log))
