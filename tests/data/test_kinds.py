"""The kinds that are inferred, and what each keeps of its column."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from fastctr import Field
from fastctr.data import Encoder, read

from .test_encoder import frame

N = 400
RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.lognormal(2, 2, N).astype(int) - 1
SECONDS = 1_700_000_000 + RANDOM.integers(10**7, size=N)
COLUMNS = {
    "n": (np.arange(N) * 3, "ignored"),
    "sampled": (RANDOM.choice(5 * N, N, replace=False), "ignored"),
    "rank": (np.random.default_rng(1).permutation(N) + 1, "integer"),
    "countdown": (N - np.arange(N), "ignored"),
    "order_no": (np.random.default_rng(2).permutation(N), "ignored"),
    "index": (np.arange(N) % (N // 2), "ignored"),
    "rowId": (RANDOM.integers(10**7, size=N), "ignored"),
    "uuid": ([f"{x:016x}" for x in RANDOM.integers(2**62, size=N)], "ignored"),
    "blank": ([None] * N, "ignored"),
    "hex": ([f"{x:08x}" for x in RANDOM.integers(2**32, size=50)] * 8, "categorical"),
    "few": (RANDOM.integers(20, size=N), "categorical"),
    "device": ([str(10**19 + x) for x in range(N // 2)] * 2, "categorical"),
    "band": (["$1 - $5", "under $1"] * (N // 2), "categorical"),
    "count": (np.where(RANDOM.random(N) < 0.2, np.nan, COUNTS), "integer"),
    "userId": (["guest", *COUNTS[1:]], "integer"),
    "views": (RANDOM.integers(10**7, size=N), "integer"),
    "wait": (pd.to_timedelta(COUNTS, "s"), "integer"),
    "ratio": (RANDOM.normal(size=N), "real"),
    "gaps": (["0.5", "NA", "1.5", "?"] * (N // 4), "real"),
    "price": ([f"${x:.2f}" for x in RANDOM.random(N)], "real"),
    "share": ([f"{x}%" for x in COUNTS], "real"),
    "when": (pd.to_datetime(SECONDS, unit="s"), "timestamp"),
    "epoch": (SECONDS * 1000, "timestamp"),
    "american": (pd.to_datetime(SECONDS, unit="s").strftime("%m/%d/%Y %I:%M %p"), "timestamp"),
    "genres": (["a|b", "c"] * (N // 2), "multi"),
    "tags": ([["x"], []] * (N // 2), "multi"),
    "history": ([list(range(n % 7)) for n in range(N)], "multi"),
    "system": ([f"iOS {n % 9}.{n % 4}" for n in range(N)], "categorical"),
    "event_id": (10**9 + np.arange(N), "ignored"),
    "nearly": (np.arange(N).clip(5), "ignored"),
    "balance": ([f"(${x:.2f})" for x in RANDOM.random(N)], "real"),
    "spaced": ([" ".join(map(str, x)) for x in RANDOM.normal(size=(N, 4))], "vector"),
    "words:token_seq": (["a b", "c"] * (N // 2), "multi"),
    "embedding": (list(RANDOM.normal(size=(N, 3))), "vector"),
    "flags": (list(RANDOM.integers(2, size=(N, 6))), "vector"),
}
TABLE = pd.DataFrame({"label": np.arange(N) % 2} | {name: cells for name, (cells, _) in COLUMNS.items()})


def kinds(encoder):
    return {line.split()[0]: line.split()[1] for line in encoder.describe().splitlines()}


def test_kinds_are_inferred_and_overridden(file, fit):
    expected = {"label": "label"} | {name: kind for name, (_, kind) in COLUMNS.items()}
    assert kinds(fit(read(TABLE))) == kinds(fit(read(file(TABLE.to_csv(index=False))))) == expected
    chosen = kinds(fit(read(TABLE), categorical=["n"], numeric=["count"], multi=["words"], default="ignore"))
    assert [kind for kind in chosen.values() if kind != "ignored"] == [
        "label",
        "categorical",
        "numeric",
        "multi",
    ]


@pytest.mark.parametrize("ordered", [False, True])
def test_a_split_tells_a_rank_from_a_row_number(fit, ordered):
    table = read(TABLE[["label", "rank", "n", "countdown", "order_no"]])
    found = kinds(fit(table.split(0.3, 0.3, ordered=ordered)[0]))
    assert [name for name, kind in found.items() if kind != "ignored"] == ["label", "rank"]


def test_every_kind_is_saved_and_encodes_a_row_alone_as_in_a_file(fit, encode, tmp_path):
    encoder = fit(read(TABLE))
    encoder.save(tmp_path)
    whole, loaded = encode(encoder, read(TABLE)), Encoder.load(tmp_path)
    for n, row in enumerate(TABLE[:10].to_dict("records")):
        torch.testing.assert_close(
            list(encode(loaded, read([row]))), [t[n : n + 1] for t in whole], rtol=0, atol=0
        )
    blank = encode(loaded, read([dict.fromkeys(TABLE)]), labelled=False)
    sizes = torch.tensor([field.size for field in encoder.fields for _ in range(field.slots)])
    assert (torch.cat([whole.ids, blank.ids]) < sizes).all()
    assert blank.values.isfinite().all()


def test_integers_keep_their_ids_and_their_order(fit, encode):
    x = np.r_[np.full(6000, -1), np.tile(100_000 + np.arange(100), 40)]
    encoder = fit(frame(x=x))
    ids = encode(encoder, frame(x=np.unique(x))).ids.numpy()
    assert len(set(ids[:, 0])) == 101
    assert (np.diff(ids[:, 1]) >= 0).all()
    assert ids[0, 1] < ids[1, 1]
    assert len(set(ids[:, 1])) > 20
    assert encode(encoder, frame(x=[10**9, "word"])).ids.tolist() == [[0, ids[-1, 1]], [0, ids[0, 1] - 1]]


def test_an_outlier_does_not_flatten_the_other_numbers(fit, encode):
    x = np.r_[np.linspace(0, 1, 999), 1e12]
    batch = encode(fit(frame(x=x)), frame(x=x))
    assert batch.values[[0, 998, 999], 0].tolist() == pytest.approx([-1.73, 1.73, 8], abs=0.02)
    assert len(batch.ids[:, 1].unique()) == 6


def test_money_and_percentages_are_numbers(fit, encode):
    encoder = fit(frame(x=[0.5, -2.5]))
    plain, marked = (
        encode(encoder, frame(x=x)) for x in ([12.5, -3, 0.125, 2], ["$12.50", "-£3", "12.5%", "2 €"])
    )
    assert marked.values.equal(plain.values)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t,
        lambda t: t.as_unit("ms").asi8,
        lambda t: t.strftime("%d.%m.%Y %H:%M"),
        lambda t: t.strftime("%m/%d/%y %H:%M"),
        lambda t: t.strftime("%d.%m.%y %H:%M:%S"),
        lambda t: t.strftime("%d/%b/%Y:%H:%M:%S +0000"),
        lambda t: t.strftime("%a %b %d %H:%M:%S %Y"),
        lambda t: t.strftime("%Y%m%dT%H%M%S"),
        lambda t: t.strftime("%Y-%m-%d %H:%M:%S,000"),
        lambda t: t.strftime("%a, %d %b %Y %H:%M:%S GMT"),
        lambda t: t.strftime("%B %d, %Y %I:%M %p"),
        lambda t: t.strftime("%m/%d/%Y %I:%M:%S %p"),
    ],
)
def test_a_timestamp_gives_its_hour_and_weekday(fit, encode, write):
    encoder = fit(frame(t=write(pd.date_range("2024-01-10", periods=200, freq="h"))))
    later = pd.date_range("2031-05-20", periods=200, freq="h")
    ids = encode(encoder, frame(t=write(later))).ids
    assert ids.equal(encode(encoder, frame(t=later)).ids)
    hours, weekdays = ids[:, 2:].T.numpy()
    assert (hours - hours.min() == later.hour).all()
    assert (weekdays - weekdays.min() == later.day_of_week).all()


def test_day_first(fit, encode):
    table = frame(t=["01/02/2024", "02/02/2024"])
    assert encode(fit(table, day_first=True), table).ids[:, 3].diff().tolist() == [1]
    assert encode(fit(table, day_first=False), table).ids[:, 3].diff().tolist() == [3]
    with pytest.raises(ValueError, match="row 2: 'soon' in column 't' is not a date"):
        encode(fit(table, day_first=True), frame(t=["2024-01-01", "soon"]))


def test_vectors_are_dense_or_embedded(fit, encode):
    table = frame(a=["x", "y", "x"], v=[[0.5, 10], [1.5, 30], None])
    assert encode(fit(table), table).dense.tolist() == [[-1, -1], [1, 1], [0, 0]]
    encoder = Encoder.fit(table, mlp=False)
    assert (encoder.fields[1], encoder.num_dense) == (Field("v", 2, 2), 0)
    assert encode(encoder, table).values[:, 1:].tolist() == [[-1, -1], [1, 1], [0, 0]]
    with pytest.raises(ValueError, match=r"row 2: .* not a list of 2 finite numbers"):
        encode(encoder, frame(a=["x", "y"], v=[[1, 2], [1, 2, 3]]))


def test_whole_numbers_in_lists_of_one_length_are_ids_and_a_vector(fit, encode):
    encoder = fit(frame(v=[[1, 5], [3, 1]]), max_slots=3)
    batch = encode(encoder, frame(v=[[1, 5], [5, 3, 1]]))
    assert (batch.ids.tolist(), batch.dense.tolist()) == ([[1, 3, 0], [3, 2, 1]], [[-1, 1], [0, 0]])
    with pytest.raises(ValueError, match=r"row 21: .* not a list of 3 finite numbers"):
        fit(frame(v=[*RANDOM.normal(size=(20, 3)), [0.5]]))


def test_codes_with_a_decimal_point_keep_their_ids(fit, encode):
    table = frame(code=np.tile(250 + np.arange(200) / 100, 20))
    assert len(encode(fit(table), table).ids.unique(dim=0)) == 200


def test_a_list_of_one_word_as_spark_writes_it(fit, encode):
    table = frame(tags=["[a, b]", "[a]"])
    assert encode(fit(table, max_slots=2), table).ids.tolist() == [[1, 2], [1, 0]]


def test_a_list_keeps_its_values_whatever_lengths_training_saw(fit, encode):
    encoder, later = fit(frame(g=["a|b", "c|d"])), frame(g=["a|b|c|d", "a"])
    assert encode(encoder, later).values.count_nonzero(1).tolist() == [4, 1]
    assert encode(encoder.sized_for(later), later).ids.tolist() == [[1, 2, 3, 4], [1, 0, 0, 0]]


# Saved models hold this, so it must load, and mean the same, in every later release.
VERSION_2 = {
    "version": 2,
    "layout": {"format": "dataframe", "columns": ["label", "i", "r", "t", "v"], "label": "label"},
    "label": {"column": "label", "positive": None, "regression": False, "negatives": None},
    "features": [
        {"kind": "integer", "name": "i", "buckets": None, "vocabulary": ["7"], "missing": ["-1"],
         "edges": [5.0]},
        {"kind": "real", "name": "r", "buckets": None, "vocabulary": [], "missing": [],
         "mean": 1.0, "deviation": 2.0, "limit": 8.0,
         "edges": [2.5]},
        {"kind": "timestamp", "name": "t", "buckets": None, "vocabulary": ["1704067200"], "missing": [],
         "edges": [], "day_first": None, "per_second": None},
        {"kind": "vector", "name": "v", "separator": "|", "means": [0.0, 1.0], "deviations": [1.0, 2.0],
         "embedded": False, "optional": False},
    ],
}  # fmt: skip


def test_the_saved_format(file, encode, tmp_path):
    encoder = Encoder.load(file(json.dumps(VERSION_2), "old/encoder.json").parent)
    batch = encode(
        encoder, frame(i=[7, -1], r=[4, None], t=["2024-01-01", "2024-01-02 05:30"], v=["1|2", None])
    )
    assert batch.ids.tolist() == [[1, 4, 0, 3, 1, 3, 5, 30], [0, 2, 0, 1, 0, 3, 10, 31]]
    assert batch.values[:, 2].tolist() == [1.5, 0]
    assert batch.dense.tolist() == [[1, 0.5], [0, 0]]
    encoder.save(tmp_path / "new")
    features = [each | {"added": []} if "vocabulary" in each else each for each in VERSION_2["features"]]
    saved = json.loads((tmp_path / "new/encoder.json").read_bytes())
    assert saved == VERSION_2 | {"version": 3, "features": features}
