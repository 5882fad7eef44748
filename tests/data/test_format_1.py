"""An encoder of format 1 finds its vocabulary, which holds cells as that release spelt them."""

import json

import pandas as pd
import pytest

from fastctr.data import Encoder, read

ZONED = pd.to_datetime(["2024-06-01 10:00:00.120000001"]).tz_localize("Europe/Berlin")
SPELLINGS = {  # the cells, their texts from a DataFrame, and from Parquet if those differ
    "text": (
        ["e\u0301", "1.2e+01", "12.00", "TRUE", "[1, 2]", "a\n"],
        ["e\u0301", "1.2e+01", "12", "true", "[1, 2]", "a\n"],
        None,
    ),
    "floats": (
        [1e-7, 1.5e-5, 1e20, 123456789012345.5],
        ["1e-07", "1.5e-05", str(10**20), "123456789012345.5"],
        None,
    ),
    "sets": ([{"a"}], ["{'a'}"], ["a\x1f"]),
    "nested": ([[[1, 2]]], ["[1, 2]\x1f"], None),
    "dates": (pd.to_datetime(["2024-01-01"]), ["2024-01-01 00:00:00"], None),
    "zoned": (ZONED, ["2024-06-01 08:00:00.12+00"], ["2024-06-01 08:00:00.120000001+00"]),
    "durations": (
        pd.to_timedelta(["-25h", "800 days"]).as_unit("us"),
        ["-1 day -01:00:00", "2 years 2 months 20 days"],
        ["-90000000000", "69120000000000"],
    ),
    "bytes": ([b"ab", b"\xff'x"], ["b'ab'", 'b"\\xff\'x"'], ["ab", "\\xFF\\x27x"]),
}


def loaded(file, form, features):
    label = {"column": "label", "positive": None, "regression": False}
    content = {
        "version": 1,
        "layout": {"format": form, "columns": ["label", "x"]},
        "label": label,
        "features": features,
    }
    return Encoder.load(file(json.dumps(content), "encoder.json").parent)


@pytest.mark.parametrize(("cells", "from_frame", "from_parquet"), SPELLINGS.values(), ids=SPELLINGS)
def test_cells_keep_their_ids(file, encode, tmp_path, cells, from_frame, from_parquet):
    frame = pd.DataFrame({"label": 1, "x": cells})
    frame.to_parquet(tmp_path / "rows.parquet")
    for source, vocabulary in ((frame, from_frame), (tmp_path / "rows.parquet", from_parquet or from_frame)):
        encoder = loaded(
            file, "parquet", [{"kind": "categorical", "name": "x", "buckets": None, "vocabulary": vocabulary}]
        )
        assert encode(encoder, read(source, like=encoder.layout)).ids.flatten().tolist() == list(
            range(1, len(cells) + 1)
        )


def test_libfm_entries_keep_their_positions_and_their_scale(file, encode):
    common = {"kind": "sparse", "buckets": None, "slots": 1, "by": "position"}
    first = {"name": "field_0", "vocabulary": ["3"], "first": 0, "last": 0, "scale": 1.0}
    second = {"name": "field_1", "vocabulary": ["7"], "first": 1, "last": 1, "scale": 4.0}
    encoder = loaded(file, "libfm", [common | first, common | second])
    batch = encode(encoder, read(file("1 3:1 7:100\n0 7:2\n", "rows.libfm")))
    assert (batch.ids.tolist(), batch.values.tolist()) == ([[1, 1], [0, 0]], [[1, 25], [2, 0]])
