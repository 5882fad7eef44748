"""A request gives what the general route gives, whatever its cells and its container."""

import datetime as dt
import decimal
import enum
import itertools
import json
import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fastctr.data import Encoder, Features, _cells, read
from fastctr.data._arrow import TEXT, matching, rewritten
from fastctr.data._kinds import Categorical
from fastctr.data._kinds.base import Block
from fastctr.data._times import in_utc, instants


class Colour(str, enum.Enum):
    RED = "red"


INTEGERS = [0, 1, -1, 7, 12, 99, 1000, 12345678, 123456789, 2**53 - 1, 2**53 + 1, -(2**63), None]
FLOATS = [0.0, -0.0, 12.0, -1.0, 0.1, -2.5, 1 / 3, 1e-4, 9e-5, 1e9 + 0.5, 2.0**53, 1e16, 1e22, 1e35, np.nan]
NUMERALS = ["12", "12.0", " 12 ", "1.2e+01", "007", "-0", "-1", "-1.00", "+5", ".5", "5.", "1e3", "$3", "5%"]
NUMERALS += ["", "NA", "-", "?", "unset", "0:01:00", None]
WORDS = [
    "a",
    "b",
    "a\0",
    "a b",
    " a",
    "a\n",
    "\xa0a",
    "é",
    "e\u0301",
    "True",
    "true",
    "FALSE",
    "Tuesday",
    "b'a'",
]
WORDS += [
    "68fd1e64",
    "68fd1e640",
    "sixteen_letters_",
    "sixteen_letters_x",
    "x" * 40,
    "x" * 41,
    "1.2.3",
    "red",
]
WORDS += ["[1, 2]", "[a]", "set()", "a|b", "1 day, 2:00:00", "2024-01-02 00:00:00", "inf", *NUMERALS]
OBJECTS = [True, b"a", b"\xff", np.int64(7), np.float32(0.1), np.str_("a"), Colour.RED, pd.NA, pd.NaT, 10**30]
OBJECTS += [decimal.Decimal("12.0"), dt.date(2024, 1, 2), dt.timedelta(hours=26), np.inf, 10**400]
DATES = ["2024-01-02", "2024-01-02T03:04:05Z", "2024-01-02 03:04:05.5+01:00", "2 Jan 2024", "", None]
DATES += ["2024-01-02 00:00:00", "2024-02-29 23:59:59", "2024-01-02T03:04:05"]
LISTS = [["a", "b"], [], ["a"], ["b", "c", "é", "a", "d"], ["True", " a", ""], None]
NUMBER_POOLS = [INTEGERS, FLOATS, NUMERALS, INTEGERS + FLOATS, INTEGERS + FLOATS + NUMERALS]
ANY_POOLS = [*NUMBER_POOLS, WORDS, WORDS, [True, False], WORDS + OBJECTS + FLOATS]
POOLS = {  # each request draws a column's cells from one of its pools
    **dict.fromkeys(["short", "medium", "long", "longer", "hashed", "count", "Clicks"], ANY_POOLS),
    **dict.fromkeys(["real", "code", "numeric", "dense", "bucketed"], NUMBER_POOLS),
    "date": [DATES, [dt.datetime(2024, 1, 2, 3), None]],
    "epoch": [[1_700_000_000, 1_700_090_000, -1, None], DATES],
    "tags": [LISTS, ["a|b", "b| c||d|a", "[a, b]", "a|"], [[1, 2], [12.0, None], ()]],
    "vector": [[[0.5, 1.0], [-3.0, 1e-9], None], ["1|2", "[0.5, 2]", "NA|1"]],
}
FEATURES = Features(
    categorical=["short", "medium", "long", "longer"],
    integer=["count", "Clicks"],
    real=["real", "code"],
    numeric=["numeric"],
    dense=["dense"],
    bucketed=["bucketed"],
    timestamp=["date", "epoch"],
    multi=["tags"],
    vector=["vector"],
    hashed={"hashed": 1000, "short*count": 100},
    crosses=[["short", "count"], ["medium", "real"]],
    missing=[-1, "unset"],
    min_count=1,
    max_slots=3,
)


def training_rows(seed, rows):
    draw = random.Random(seed)
    columns = {name: draw.choices([*itertools.chain(*pools)], k=rows) for name, pools in POOLS.items()}
    for name, most in {"short": 8, "medium": 16, "long": 40, "count": 8, "Clicks": 16}.items():
        texts = read({"x": columns[name]}).column("x")
        columns[name] = [cell if len(cell.encode()) <= most else "a" for cell in texts]
    columns["real"] = [draw.gauss(0, 5) for _ in range(rows)]
    columns["code"] = draw.choices([n / 2 for n in range(30)], k=rows)
    columns["numeric"] = columns["dense"] = draw.choices([1, 5, None], k=rows)
    columns["epoch"] = [1_700_000_000 + 9000 * draw.randrange(50) for _ in range(rows)]
    return read(columns | {"label": [0, 1] * (rows // 2)})


@pytest.fixture(scope="module")
def encoders():
    fitted = Encoder.fit(training_rows(0, 400), features=FEATURES)
    small = Encoder.fit(training_rows(1, 20), features=FEATURES, mlp=False)
    format_1 = Encoder(fitted._features, fitted._labels, fitted.layout | {"spelling": 1})
    return {"fitted": fitted, "grown": small.grown(training_rows(2, 400), min_count=1), "format 1": format_1}


def typed(convert, fallback):
    """Makes a column in a library's own type, if it has one for those cells."""

    def column(cells):
        try:
            return convert(cells)
        except (ValueError, TypeError, OverflowError, pa.ArrowException):
            return fallback(cells)

    return column


def objects(cells):
    return np.fromiter(cells, object, len(cells))


def as_float32(cells):
    with np.errstate(over="ignore"):
        return np.array(cells, np.float32) if {*map(type, cells)} == {float} else objects(cells)


def by_column(whole, column):
    return lambda columns: whole({name: column(cells) for name, cells in columns.items()})


def records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def arrow(cells):
    return typed(pa.array, lambda _: pa.array([None if x is None else str(x) for x in cells]))(cells)


def with_scalars(columns):
    return {
        name: cells[0] if n % 2 and name not in ("tags", "vector") else cells
        for n, (name, cells) in enumerate(columns.items())
    }


CONTAINERS = {
    "lists": dict,
    "scalars": with_scalars,
    "one row": lambda columns: records(columns)[0],
    "other names": lambda columns: {f" {name.upper()}": columns[name] for name in reversed(columns)} | {0: 1},
    "records": records,
    "sparse records": lambda columns: [*records(columns), {}],
    "arrays": by_column(dict, typed(np.array, objects)),
    "float32": by_column(dict, as_float32),
    "pandas": by_column(pd.DataFrame, typed(pd.Series, lambda cells: pd.Series(cells, dtype=object))),
    "pandas objects": by_column(pd.DataFrame, lambda cells: pd.Series(cells, dtype=object)),
    "pandas on Arrow": by_column(pd.DataFrame, lambda cells: pd.arrays.ArrowExtensionArray(arrow(cells))),
    "pandas nullable": lambda columns: by_column(pa.table, arrow)(columns).to_pandas().convert_dtypes(),
    "pandas categories": lambda columns: by_column(pa.table, arrow)(columns).to_pandas(
        strings_to_categorical=True
    ),
    "polars": lambda columns: pl.from_arrow(by_column(pa.table, arrow)(columns)),
    "Arrow": by_column(pa.table, arrow),
    "Arrow chunks": lambda columns: pa.concat_tables([by_column(pa.table, arrow)(columns)] * 2)[1:],
}


def drawn(draw, rows):
    return {name: draw.choices(draw.choice(pools), k=rows) for name, pools in POOLS.items()}


def bits(encoded):
    arrays = {name: (x.dtype, x.shape, x.tobytes()) for name, x in encoded._arrays.items()}
    return arrays, list(encoded.unknown.items())


def general(encoder, source):
    (part,) = encoder._parts(read(source, like=encoder.layout), labelled=False)
    return part


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # of pandas, as it converts
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", ["fitted", "grown", "format 1"])
def test_a_request_is_encoded_as_any_rows_are(encoders, caplog, name, container):
    encoder, draw, compared = encoders[name], random.Random(name + container), 0
    for rows in (1, 1, 3, 3, 30, 100):
        source = CONTAINERS[container](drawn(draw, rows))
        caplog.clear()
        found, warnings = encoder._request(source), list(caplog.messages)
        caplog.clear()
        try:
            expected = general(encoder, source)
        except ValueError:
            assert found is None
            continue
        if found is None:  # only for cells that are too rare to be worth it
            assert str(10**400) in str(source) or "as many values as there are rows" in caplog.text
            assert not warnings
            continue
        assert (bits(found), warnings) == (bits(expected), caplog.messages)
        compared += 1
    assert compared


@pytest.mark.parametrize("last", ["e\u0301", "\r", "set()"])
def test_the_cheap_tests_of_a_cell_agree_with_its_patterns(last):
    pieces = ["0", "1", "-", ".", "e", "+", " ", "\n", "True", ":00", " day", "b'", "'", "[", "]", "|", last]
    cells = ["".join(parts) for n in range(5) for parts in itertools.product(pieces, repeat=n)]
    texts = expected = pa.array(cells + [word for word in WORDS + DATES if word and word.isascii()], TEXT)
    for _, pattern, rewrite in _cells._RULES:
        expected = rewritten(expected, matching(expected, pattern), rewrite)
    assert _cells.canonical(texts).equals(expected)
    for start in range(0, len(texts), 50):
        assert _cells.canonical(texts[start : start + 50]).equals(expected[start : start + 50])


def test_plain_decimals_are_read_as_any_numbers_are():
    for cell in ("".join(parts) for n in range(5) for parts in itertools.product("01.-", repeat=n)):
        number = float(cell) if re.fullmatch(_cells.NUMBER, cell) else np.nan
        np.testing.assert_equal(_cells.plain_numbers(pa.array([cell], TEXT)), [number])


def test_the_usual_dates_are_read_as_any_are():
    days = ["1900-01-01", "1969-12-31", "2023-02-29", "2024-02-29", "2024-00-10", "2099-12-31"]
    clocks = ["T00:00:00", " 23:59:59.999999999", " 24:00:00", "T12:00:60", " 00:00:00.000", " 01:60:00.5"]
    zones = ["", "Z", "+05:30", "-01", "+25:00", "\n"]
    texts = pa.array(map("".join, itertools.product(days, ["", *clocks], zones)), TEXT)
    read_together, written_together = np.stack(instants(texts), 1), in_utc(texts)
    for n in range(0, len(texts), 5):
        assert (np.stack(instants(texts[n : n + 1]), 1) == read_together[n]).all()
        assert in_utc(texts[n : n + 1])[0] == written_together[n]


def test_threads_share_an_encoder_from_its_first_request(encoders, tmp_path):
    encoders["grown"].save(tmp_path)
    encoder, draw = Encoder.load(tmp_path), random.Random(0)
    sources = [
        {name: draw.choices(POOLS[name][0], k=n) for name in draw.sample([*POOLS], len(POOLS))}
        for n in range(1, 17)
    ]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(encoder._request, sources * 4))
    assert list(map(bits, found)) == [bits(general(encoders["grown"], source)) for source in sources] * 4
    assert bits(pickle.loads(pickle.dumps(encoder))._request(sources[0])) == bits(found[0])


def test_every_token_of_a_large_vocabulary_is_found(fit):
    tokens = [f"{n:x}" for n in range(40_000)]
    columns = {"a": tokens, "b": tokens[::-1], "c": [f"user {token:>20}" for token in tokens]}
    encoder = fit(read(columns | {"label": [0, 1] * 20_000}).split()[0], default="categorical")
    encoder._warm_up()
    parts = [{name: cells[n : n + 4000] for name, cells in columns.items()} for n in range(0, 40_000, 4000)]
    found = np.concatenate([encoder._request(part)._arrays["ids"] for part in parts])
    assert (found == general(encoder, columns)._arrays["ids"]).all()


def test_other_sources_and_faults_are_left_to_the_general_route(fit, file):
    encoder = fit(read({"label": [0, 1], "a": ["x", "y"], "r": [0.5, 1.5]}))
    stream = pa.table({"a": ["x"], "r": [1]}).to_reader()
    others = [file("a,r\nx,1\n"), "rows.csv", ["rows.csv"], stream, [], {}, None, {"a": ["x"] * 5000, "r": 1}]
    faults = [{"a": "x"}, {"a": "x", "r": "word"}, {"a": ["x"], "r": [1, 2]}, {"a": "x", " a": "y", "r": 1}]
    faults += [{"a": "x" * (3 << 20), "r": 1}, {"a": "\ud800", "r": 1}, {"a": {"x": 1}, "r": 1}]
    assert [encoder._request(source) for source in others + faults] == [None] * len(others + faults)
    assert len(stream.read_all()) == 1
    sparse = fit(read(file("1 3:1\n0 4:1\n", "rows.libfm")))
    sparse._warm_up()
    assert sparse._request({"features": "3:1"}) is None


def test_a_new_kind_needs_no_code_for_requests(fit):
    @dataclass(kw_only=True)
    class Sign(Categorical):
        def encode(self, rows):
            x, _, places = rows.numbers(self.name, [])
            return Block((x > 0)[places, None])

    fitted = fit(read({"label": [0, 1], "a": [-1, 1]}))
    encoder = Encoder([Sign(name="a", vocabulary=["x"])], fitted._labels, fitted.layout)
    assert encoder._request({"a": [3, -3]})._arrays["ids"].tolist() == [[1], [0]]


HISTORY, TASTE = ["a", "b", "c"], [0.5, 2.0]


@pytest.fixture
def with_lists(fit):
    columns = {"item": ["a", "b"], "history": [HISTORY, ["a"]], "taste": [TASTE, [1.5, 0.0]]}
    return fit(read(columns | {"label": [0, 1]}))


@pytest.mark.parametrize(
    ("item", "history", "meant"),
    [
        (["a", "b"], HISTORY, [HISTORY] * 2),
        (["a", "b"], np.array(HISTORY), [HISTORY] * 2),
        (["a", "b"], [], [[]] * 2),
        (["a", "b"], ["c"], [["c"]] * 2),
        (["a", "b", "a"], [HISTORY], [HISTORY] * 3),
        ("a", HISTORY, [HISTORY]),
        (["a"], HISTORY, [HISTORY]),
        ("a", ["a|b", "c"], [["a", "b"], ["c"]]),
        (["a", "b"], [["a"], ["b"]], [["a"], ["b"]]),
    ],
)
def test_one_flat_list_serves_all_rows(with_lists, caplog, item, history, meant):
    source = {"item": item, "History": history, "taste": TASTE}
    expected = bits(general(with_lists, {"item": item, "history": meant, "taste": [TASTE] * len(meant)}))
    assert bits(with_lists._request(source)) == bits(general(with_lists, source)) == expected
    assert not caplog.messages


def test_a_flat_list_as_long_as_the_rows_gives_each_a_value_and_a_warning(with_lists, caplog, tmp_path):
    source = {"item": ["a", "b"], "history": ["b", "c"], "taste": TASTE}
    assert with_lists._request(source) is None
    assert bits(general(with_lists, source)) == bits(
        general(with_lists, source | {"history": [["b"], ["c"]]})
    )
    assert ["'history' holds lists, and has as many values" in text for text in caplog.messages] == [True]
    with_lists.save(tmp_path)
    assert "lists" not in json.loads((tmp_path / "encoder.json").read_bytes())["layout"]
    assert Encoder.load(tmp_path).layout == with_lists.layout
