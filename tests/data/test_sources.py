"""A table is the same from every kind of source."""

import datetime as dt
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from fastctr.data import read

from .test_read import BODY, CELLS, CLEAN, cells

COLUMNS = {"label": [1, 0, 1], "city": ["New York", None, "Köln"], "price": [12, 3.5, 7]}
IN_MEMORY = {
    "dict": lambda: COLUMNS,
    "arrays": lambda: {name: np.array(values) for name, values in COLUMNS.items()},
    "series": lambda: dict(pd.DataFrame(COLUMNS, index=[5, 3, 1]).items()),
    "records": lambda: pd.DataFrame(COLUMNS).to_dict("records"),
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas on Arrow": lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "categories": lambda: pd.DataFrame(COLUMNS).astype("category"),
    "polars": lambda: pl.DataFrame(COLUMNS, strict=False),
    "polars categories": lambda: pl.DataFrame(COLUMNS, strict=False).cast({"city": pl.Categorical}),
    "Arrow": lambda: pa.table(COLUMNS),
    "Arrow stream": lambda: pa.table(COLUMNS).to_reader(2),
}


@pytest.mark.parametrize("source", IN_MEMORY.values(), ids=IN_MEMORY)
def test_rows_in_memory(source):
    assert cells(read(source())) == CELLS


def test_one_value_serves_all_rows_and_a_key_may_be_left_out():
    assert cells(read({"user": "ann", "item": [1, 2]})) == {"user": ["ann", "ann"], "item": ["1", "2"]}
    assert cells(read([{"a": 1}, {"b": 2}])) == {"a": ["1", ""], "b": ["", "2"]}
    assert len(read([], like=read(COLUMNS).layout)) == 0


@pytest.mark.parametrize(
    ("suffix", "codec"), [("bz2", "bz2"), ("zst", "zstd"), ("lz4", "lz4"), ("GZ", "gzip")]
)
def test_compressed_text(tmp_path, suffix, codec):
    with pa.output_stream(tmp_path / f"rows.csv.{suffix}", compression=codec) as stream:
        stream.write(CLEAN.encode())
    assert cells(read(tmp_path / f"rows.csv.{suffix}")) == CELLS


def test_several_files(file, tmp_path):
    paths = [
        file(CLEAN, "log/1.csv"),
        file("PRICE;label;city\n9;0;Rome\n", "log/2.csv"),
        file(BODY, "log/3.csv.gz"),
    ]
    file("done", "log/_SUCCESS")
    file("", "log/4.csv")
    expected = {
        name: [*CELLS[name], cell, *CELLS[name]] for name, cell in zip(CELLS, ["0", "Rome", "9"], strict=True)
    }
    for source in (paths, tmp_path / "log", str(tmp_path / "log/*.csv*"), str(tmp_path / "l?g")):
        assert cells(read(source)) == expected
    with pytest.raises(ValueError, match=r"other\.csv and .*1\.csv differ in their columns: price"):
        read([paths[0], file("label,city\n1,Rome\n", "other.csv")])
    with pytest.raises(FileNotFoundError, match="no file"):
        read(str(tmp_path / "*.parquet"))


def test_only_some_parts_have_the_index_of_pandas(tmp_path):
    frame = pd.DataFrame(COLUMNS)
    for n, part in enumerate([frame.iloc[[2, 0, 1]], frame, frame.iloc[[2, 0, 1]]]):
        part.to_parquet(tmp_path / f"{n}.parquet")
    assert (len(read(tmp_path)), len(read(sorted(tmp_path.iterdir())[1:]))) == (9, 6)


def test_a_fault_names_its_own_file(file, fit):
    with pytest.raises(ValueError, match=r"b\.csv, line 3: the label"):
        fit(read([file(CLEAN, "a.csv"), file(CLEAN.replace("\n0", "\n7"), "b.csv")]))


def test_partitions_are_columns(tmp_path):
    parquet.write_to_dataset(pa.table(COLUMNS), tmp_path / "log", ["city"])
    for source in (tmp_path / "log", str(tmp_path / "log/*/*.parquet")):
        assert cells(read(source)) == {
            "label": ["1", "1", "0"],
            "price": ["7", "12", "3.5"],
            "city": ["Köln", "New York", ""],
        }


NOON = pd.Timestamp("2024-03-01 12:00:00.000000001", tz="Europe/Berlin")
VALUES = {
    "date": ([pd.Timestamp("2024-01-02")], "2024-01-02", [dt.date(2024, 1, 2), "2024-01-02T00:00:00.000Z"]),
    "zoned": ([NOON], "2024-03-01 11:00:00.000000001", [NOON.tz_convert("Asia/Kolkata"), NOON.isoformat()]),
    "duration": ([pd.Timedelta(hours=26, seconds=0.5)], "26:00:00.5", [dt.timedelta(hours=26, seconds=0.5)]),
    "negative duration": (
        [pd.Timedelta(hours=-1)],
        "-01:00:00",
        [dt.timedelta(hours=-1), np.timedelta64(-1, "h")],
    ),
    "time": ([dt.time(1, 2, 3, 500_000)], "01:02:03.5", ["1:02:03.50"]),
    "bytes": (["café's".encode()], "café's", []),
    "small": ([1.5e-7], "0.00000015", ["1.499999999999999932e-07", decimal.Decimal("1.5e-7")]),
    "long": ([1234567890123456789.0], "1234567890123456768", []),
    "set": ([{"a"}], "a\x1f", []),
    "large": ([1e20], "100000000000000000000", [10**20, "1E+20"]),
    "words": (
        [["a b", "it's", "é"]],
        "a b\x1fit's\x1fé\x1f",
        [json.dumps(["a b", "it's", "é"]), ("a b", "it's", "é")],
    ),
    "array": ([np.array([1, -2])], "1\x1f-2\x1f", ["[1, -2]", "[np.int64(1), np.int64(-2)]", "(1, -2)"]),
}


@pytest.mark.parametrize(("column", "expected", "alike"), VALUES.values(), ids=VALUES)
def test_a_value_is_the_same_in_every_format(tmp_path, column, expected, alike):
    frame = pd.DataFrame({"label": 1, "x": column})
    frame.to_csv(tmp_path / "pandas.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    sources = [
        frame,
        frame.astype(object),
        pa.table(frame),
        *tmp_path.iterdir(),
        *([{"x": x}] for x in alike),
    ]
    if isinstance(column[0], pd.Timestamp):
        csv.write_csv(pa.table(frame), tmp_path / "arrow.csv")
        sources.append(tmp_path / "arrow.csv")
    assert [read(source).column("x")[0] for source in sources] == [expected] * len(sources)


def test_a_large_float32_is_its_shortest_decimal_unless_an_older_encoder_reads_it(tmp_path):
    frame = pd.DataFrame({"label": 1, "x": np.array([123456789, -3e10, 1.1e20, 0.1, 7], np.float32)})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    layout, shortest = read(frame).layout, ["123456790", "-30000000000", str(11 * 10**19), "0.1", "7"]
    for source in (frame, pl.from_pandas(frame), *tmp_path.iterdir()):
        assert read(source).column("x").tolist() == read(source, like=layout).column("x").tolist() == shortest
    assert read(tmp_path).column("x").tolist() == shortest * 2
    older = {key: value for key, value in layout.items() if key != "spelling"}
    for source in (frame, tmp_path / "rows.parquet"):
        for like in (older, older | {"spelling": 1}, read(frame, like=older).layout):
            assert read(source, like=like).column("x")[:2].tolist() == ["123456792", "-30000001024"]


def test_other_texts_stay_as_they_are():
    texts = [
        "007",
        "1e3",
        "1.10",
        "[removed]",
        "(0, 5]",
        "2024-13-45 10:00:00",
        "12:30",
        "b'",
        "+5",
        "3 days ago",
    ]
    assert read({"x": texts}).column("x").tolist() == texts
