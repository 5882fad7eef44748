import hashlib
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch

import fastctr
from fastctr import Field
from fastctr.data import Encoder, Features, read


def frame(**columns):
    count = len(next(iter(columns.values())))
    return read(pd.DataFrame({"label": np.arange(count) % 2, **columns}))


def test_rare_and_unseen_values_get_the_unknown_id_and_are_counted(fit, tmp_path):
    encoder = fit(frame(a=["x", "x", "x", None, None, "rare"]), min_count=2)
    encoded = encoder.encode(frame(a=["new", "x", None, "rare", "new"]), tmp_path)
    assert encoder.fields == [Field("a", 3)]
    assert next(encoded.batches(5)).ids.flatten().tolist() == [0, 1, 2, 0, 0]
    assert encoded.unknown == {"a": 3}


@pytest.mark.parametrize(
    "pair", [("007", "7"), (2**24, 2**24 + 1), (10**19, 10**19 + 1), ("1e3", "1000"), ("1.1", "1.10")]
)
def test_ids_stay_distinct(file, fit, encode, pair):
    table = read(file("label,ad_id\n0,{}\n1,{}\n".format(*pair)))
    assert sorted(encode(fit(table, categorical=["ad_id"]), table).ids.flatten().tolist()) == [1, 2]


def test_only_the_training_rows_are_fitted(fit, encode):
    train, _, test = frame(a=list("xxxy"), x=[1.5, 2.5, 2.0, 1e9]).split(0, 0.25, ordered=True)
    batch = encode(fit(train, numeric=["x"]), test)
    assert (batch.ids.tolist(), batch.values.tolist()) == ([[0, 0]], [[1, 8]])


def test_scaled_numbers(fit, encode):
    table = frame(a=[1e6, 3e6, 3e6, 1e6], b=[2, -1, 4, None], c=[5, 5, 5, 5], d=[0, 4, None, None])
    encoder = fit(table, default="numeric", dense=["d"], missing=[-1])
    batch = encode(encoder, table)
    assert (encoder.fields, encoder.num_dense) == ([Field("a", 1), Field("b", 2), Field("c", 1)], 1)
    assert batch.ids.T.tolist() == [[0] * 4, [0, 1, 0, 1], [0] * 4]
    assert batch.values.T.tolist() == [[-1, 1, 1, -1], [-1, 1, 1, 1], [0] * 4]
    assert batch.dense.flatten().tolist() == [-1, 1, 0, 0]


def test_buckets(fit, encode):
    encoder = fit(frame(x=[0.5, 100]), bucketed=["x"])
    inside = [0.5, 1, 2, 3, 7, 8, 100]
    batch = encode(encoder, frame(x=[None, -3, 0, 1e-9, *inside, 1e9]))
    expected = [3 + math.floor(2 * math.log(x)) + 2 for x in inside]
    assert batch.ids.flatten().tolist() == [0, 1, 2, 3, *expected, expected[-1]]
    assert encoder.fields == [Field("x", expected[-1] + 1)]
    assert batch.values is batch.dense is None


def test_multi_valued_columns(fit, encode, caplog, tmp_path):
    encoder = fit(frame(g=["a; b", "a", None]), multi={"g": ";"}, max_slots=2)
    batch = encode(encoder, frame(g=["b;a", "z;", None, "a;a;b"]))
    assert batch.ids.tolist() == [[3, 1], [0, 0], [2, 0], [1, 1]]
    assert batch.values.tolist() == [[0.5, 0.5], [1, 0], [1, 0], [0.5, 0.5]]
    assert "1 values of 'g' did not fit" in caplog.text
    lists = pd.DataFrame({"g": [["b", "a"], ["a;b"], []]})
    lists.to_parquet(tmp_path / "lists.parquet")
    for source in (lists, tmp_path / "lists.parquet"):
        assert encode(encoder, read(source), labelled=False).ids.tolist() == [[3, 1], [0, 0], [2, 0]]
    assert fit(frame(g=["a|b|c", "a"]), max_slots=2).fields == [Field("g", 3, 2)]


def test_crosses(fit, encode):
    table = frame(a=["x", "xy", "x", "x"], b=["yz", "z", "yz", None], p=[100.5, 1.5, 101.5, 9.5])
    encoder = fit(table, crosses=[["a", "b"], ["a", "p"]], ignore=["b"], bucketed=["p"])
    assert [field.name for field in encoder.fields] == ["a", "p", "a*b", "a*p"]
    assert encode(encoder, table).ids[:, 2:].T.tolist() == [[1, 3, 1, 2], [1, 3, 1, 2]]


def test_hashing_is_md5(fit, encode):
    table = frame(a=["Köln", None, "7"], b=[1, 2, 3])
    ids = encode(fit(table, crosses=[["a", "b"]], hashed={"a": 1000, "a*b": 2**31 - 1}), table).ids

    def md5(token):
        return int(hashlib.md5(token.encode()).hexdigest()[:15], 16)

    assert ids[:, 0].tolist() == [md5(token) % 1000 for token in ("Köln", "", "7")]
    assert ids[0, 2] == md5("Köln\x1f1") % (2**31 - 1)


def test_a_value_means_the_same_in_every_file(file, fit, encode, tmp_path):
    table = read(file("label,n,x,flag\n1,12,12,True\n0,,2.5,False\n1,3,4,True\n"))
    encoder = fit(table)
    later = pd.DataFrame({"flag": [True, False, True], "extra": 0, "x": [12, 2.5, 4], "n": [12, None, 3]})
    later.to_parquet(tmp_path / "later.parquet")
    expected = encode(encoder, table)
    for source in (later, tmp_path / "later.parquet", file(later.to_csv(index=False))):
        batch = encode(encoder, read(source, like=encoder.layout), labelled=False)
        torch.testing.assert_close(batch[:2], expected[:2], rtol=0, atol=0)
        assert batch.labels is None
    with pytest.raises(ValueError, match="no column 'x'"):
        encode(encoder, read(later.drop(columns="x")), labelled=False)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ("1 0 1.0", {}, [1, 0, 1]),
        ("+1 -1 -1.0", {}, [1, 0, 0]),
        ("TRUE false True", {}, [1, 0, 1]),
        ("Yes NO n", {}, [1, 0, 0]),
        ("click skip Click", {"positive": "click"}, [1, 0, 1]),
        ("1 2.0 2", {"positive": 2}, [0, 1, 1]),
        ("False True false", {"positive": False}, [1, 0, 1]),
        ("4.5 -2 1e3", {"regression": True}, [4.5, -2, 1000]),
    ],
)
def test_labels(file, encode, cells, options, expected):
    table = read(file("a,y\n" + "".join(f"x,{cell}\n" for cell in cells.split())))
    assert encode(Encoder.fit(table, label="y", **options), table).labels.tolist() == expected


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("1,x\n\n,\n2,x", {}, "line 5: the label 'y' is '2'.* name the positive"),
        ("1,x\n,x", {}, "line 3: the label 'y' is empty"),
        ("1,x\n0,x\n-1,x", {}, "both -1 and 0"),
        ("a,x\nb,x", {"positive": "c"}, "never 'c'. It holds a, b"),
        ("1,x\nnan,x", {"regression": True}, "line 3: .* not a finite number"),
        ("1,x", {"label": None}, "name the label"),
        ("", {}, "has no rows"),
        ("1,1.5\n0,inf", {"numeric": ["a"]}, "line 3: 'inf' in column 'a' is not a finite number"),
        ("".join(f"1,{n}.5\n" for n in range(20)) + "0,oops", {}, "line 22: 'oops' in column 'a'"),
        ('1,"1,5"\n0,2', {}, "holds '1,5'.* set decimal"),
        ("1,1 234.5\n0,2", {}, "holds '1 234.5'.* thousands"),
        ('1,"$1,234"\n0,$2', {}, "thousands"),
        ("1,$1.5\n0,€2", {}, "numbers in . and €: convert them"),
        ("".join(f"1,{n} kg\n" for n in range(30)), {}, "'0 kg': remove the unit"),
        ("".join(f"1,{n}ms\n" for n in range(30)), {}, "'0ms': remove the unit"),
        ("".join(f"1,2024-01-01 10:{n:02} PST\n" for n in range(30)), {}, "write times as"),
        ("1,01/02/2024\n0,03/02/2024", {}, "set day_first"),
        ("1,x", {"ignore": ["a"]}, "no column to embed"),
        ("1,x", {"ignore": ["b"]}, "no column 'b'"),
        ("1,x", {"numeric": ["y"]}, "is the label"),
        ("1,x", {"crosses": [["a", "y"]]}, "must not take the label"),
        ("1,2", {"numeric": ["a"], "bucketed": ["a"]}, "both numeric and bucketed"),
        ("1,2", {"numeric": ["a"], "hashed": {"a": 9}}, "must be categorical or multi"),
    ],
)
def test_a_fault_is_named(file, rows, options, message):
    features = {key: value for key, value in options.items() if key in Features.__annotations__}
    others = {"label": "y"} | {key: value for key, value in options.items() if key not in features}
    with pytest.raises(ValueError, match=message):
        Encoder.fit(read(file(f"y,a\n{rows}\n")), features=Features(**features), **others)


def test_labels_that_are_spelt_unlike_the_positive_one_are_refused(encode):
    encoder = Encoder.fit(frame(a=["x", "y"], label=["click", "skip"]), positive="click")
    assert encode(encoder, frame(a=["x", "y"], label=["skip", "SKIP"])).labels.tolist() == [0, 0]
    with pytest.raises(ValueError, match=r"never 'click'\. It holds 0, 1"):
        encode(encoder, frame(a=["x", "y"]))


def test_a_fault_in_a_later_file_is_named(file, fit, encode):
    encoder = fit(frame(x=[0.5, 1.5]))
    with pytest.raises(ValueError, match="line 3: '1_0' in column 'x'"):
        encode(encoder, read(file("label,x\n1,2\n0,1_0\n")))
    with pytest.raises(ValueError, match="the DataFrame, row 2: the label"):
        encode(encoder, frame(x=[1, 2], label=[1, 5]))


@pytest.mark.parametrize(
    "options",
    [{"numeric": "a"}, {"multi": {"a": ""}}, {"default": "text"}, {"crosses": ["a", "b"]}, {"hashed": ["a"]},
     {"min_count": 0}, {"max_slots": 10**6}, {"hashed": {"a": 2**31}}, {"missing": -1}],
)  # fmt: skip
def test_bad_features(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        Features(**options)


@pytest.mark.parametrize("model", [fastctr.models.AFM, fastctr.models.FFM, fastctr.models.DCN])
def test_raw_numbers_in_the_millions_reach_a_model_scaled(fit, encode, model):
    table = frame(a=list("xyxz"), x=[1e6, 9e6, None, 4e9], g=["a|b", "a", "b|c", None])
    encoder = fit(table, numeric=["x"])
    batch = encode(encoder, table)
    torch.manual_seed(0)
    assert model(encoder.fields).eval()(*batch[:3]).abs().max() < 5


# Saved models hold this, so it must load, and mean the same, in every later release.
VERSION_1 = {
    "version": 1,
    "layout": {"format": "csv", "header": True, "delimiter": ",", "quote": '"', "decimal": ".",
               "columns": ["y", "a", "h", "x", "d", "b", "g"], "label": "y"},
    "label": {"column": "y", "positive": "click", "regression": False},
    "features": [
        {"kind": "categorical", "name": "a", "buckets": None, "vocabulary": ["", "é"]},
        {"kind": "categorical", "name": "h", "buckets": 1000, "vocabulary": []},
        {"kind": "numeric", "name": "x", "missing": ["-1"], "mean": 1.0, "deviation": 2.0, "limit": 8.0,
         "gaps": True},
        {"kind": "dense", "name": "d", "missing": [], "mean": 0.0, "deviation": 4.0, "limit": 8.0,
         "gaps": False},
        {"kind": "bucketed", "name": "b", "missing": [], "low": 0, "high": 5},
        {"kind": "multi", "name": "g", "buckets": None, "vocabulary": ["p", "q"], "slots": 2,
         "separator": "|"},
        {"kind": "cross", "name": "a*b", "buckets": None, "vocabulary": ["é\x1fb4", "\x1f-"],
         "columns": ["a", "b"], "numbers": ["b"], "missing": []},
    ],
}  # fmt: skip


def test_the_saved_format(file, encode, tmp_path):
    encoder = Encoder.load(file(json.dumps(VERSION_1), "old/encoder.json").parent)
    batch = encode(encoder, read(file("y,a,h,x,d,b,g\nclick,é,abc,4,1,10,q|p\nno,,abc,-1,,-2,r\n")))
    abc = 0x900150983CD24FB % 1000
    assert batch.ids.tolist() == [[2, abc, 0, 7, 2, 1, 1], [1, abc, 1, 1, 0, 0, 2]]
    assert batch.values.tolist() == [[1, 1, 1.5, 1, 0.5, 0.5, 1], [1, 1, 1, 1, 1, 0, 1]]
    assert (batch.dense.tolist(), batch.labels.tolist()) == ([[0.25], [0]], [1, 0])
    encoder.save(tmp_path / "new")
    again = encode(Encoder.load(tmp_path / "new"), read(tmp_path / "rows.csv"))
    torch.testing.assert_close(again, batch, rtol=0, atol=0)
    for content, message in [(json.dumps({"version": 4}), "version 4.* upgrade"), ("{", "damaged")]:
        with pytest.raises(ValueError, match=message):
            Encoder.load(file(content, "encoder.json").parent)
