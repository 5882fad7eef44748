"""The files that `predict` and `recommend` write."""

import csv
import io
import os
import stat

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from fastctr._atomic import replacing
from fastctr.cli import main
from fastctr.training import predict, recommend
from fastctr.training._commands.output import delimited

from .choices import fit

ITEMS = ["=1+1", "+a", "-2+3", "@SUM(A1)", "-5", "+1.5e3", "a=b", 'é,"x"']
SAFE = ["'=1+1", "'+a", "'-2+3", "'@SUM(A1)", *ITEMS[4:]]
PAIRS = pd.DataFrame(
    [(f"={u}", ITEMS[(u + n) % 8]) for u in range(8) for n in range(5)], columns=["user", "item"]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("output") / "out"
    fit(PAIRS, out, training={"epochs": 1})
    return out


def cells(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


@pytest.mark.parametrize(
    ("name", "delimiter", "compression"),
    [
        ("a.csv", ",", None),
        ("a", ",", None),
        ("a.json.txt", ",", None),
        ("a.2024", ",", None),
        ("a.TSV", "\t", None),
        ("a.csv.gz", ",", "gzip"),
        ("a.gz", ",", "gzip"),
        ("a.tsv.bz2", "\t", "bz2"),
        ("a.b.tsv.zst", "\t", "zstd"),
        ("a.txt.lz4", ",", "lz4"),
        ("a.csv.BR", ",", "brotli"),
    ],
)
def test_text_has_the_format_of_its_name_and_no_formula(name, delimiter, compression, folder, tmp_path):
    def written():
        with pa.input_stream(tmp_path / name, compression=compression) as stream:
            return cells(stream.read().decode(), delimiter)

    (found,) = recommend(folder, "=0", include_seen=True, out=tmp_path / name)
    header, *rows = written()
    assert header == ["user", "rank", "item", "score"]
    assert sorted(found.items) == sorted(ITEMS)
    assert [row[:3] for row in rows] == [
        ["'=0", str(rank), SAFE[ITEMS.index(item)]] for rank, item in enumerate(found.items, 1)
    ]
    assert [float(row[3]) for row in rows] == pytest.approx(found.scores)
    scores = predict(folder, PAIRS, out=tmp_path / name)
    assert written() == [["score"], *([f"{score:.9g}"] for score in scores)]


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.PQ"])
def test_parquet_keeps_ids_and_types(name, folder, tmp_path):
    path = tmp_path / name
    (found,) = recommend(folder, "=0", include_seen=True, out=path)
    table = parquet.read_table(path)
    expected = {"user": ["=0"] * 8, "rank": [*range(1, 9)], "item": found.items, "score": found.scores}
    assert table.to_pydict() == expected
    recommend(folder, [], out=path)
    assert parquet.read_table(path).equals(table[:0])
    assert predict(folder, PAIRS, out=path).tolist() == parquet.read_table(path)["score"].to_pylist()


def test_standard_output_holds_no_formula(folder, capsys):
    assert main(["recommend", str(folder), "--user", "=0", "--include-seen"]) == 0
    assert {(row[0], row[2]) for row in cells(capsys.readouterr().out)[1:]} == {
        ("'=0", item) for item in SAFE
    }


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_no_formula_can_break_out_of_its_cell(delimiter):
    inner, leading = ["a\r=1", "a\n=1", "a,=1", "a\t=1", '",=1'], ["\t=1", "\r=1", "-", "-5\n=1", "-inf"]
    text = "".join(delimited({"=id": inner + leading}, delimiter))
    assert cells(text, delimiter) == [[cell] for cell in ["'=id", *inner, *(f"'{each}" for each in leading)]]


@pytest.mark.parametrize("suffix", [".xlsx", ".JSON", ".jsonl", ".zip", ".json.gz", ".parquet.gz", ".xz"])
def test_another_known_format_is_refused_before_any_work(suffix, tmp_path):
    for command in (predict, recommend):
        with pytest.raises(ValueError, match=f"does not write {suffix.lower()} files"):
            command(tmp_path / "no model", data="unread.csv", out=tmp_path / f"new/scores{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_a_file_keeps_its_permissions(name, mode, folder, tmp_path):
    path = tmp_path / name
    path.touch()
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    before = path.stat()
    predict(folder, PAIRS, out=path)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert after.st_size


def test_a_replacement_is_private_until_it_is_whole_and_a_new_file_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    with replacing(tmp_path / "new") as partial:
        partial.write_text("first")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "plain").stat().st_mode
    with replacing(tmp_path / "new") as partial:
        partial.write_text("second")
        assert stat.S_IMODE(partial.stat().st_mode) == 0o600
