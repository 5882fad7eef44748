import json
import random

import numpy as np
import pandas as pd
import pytest

from fastctr.data import _store, read
from fastctr.data._readers import delimited, files

CLEAN = "label,city,price\n1,New York,12\n0,,3.5\n1,Köln,7\n"
CELLS = {"label": ["1", "0", "1"], "city": ["New York", "", "Köln"], "price": ["12", "3.5", "7"]}
BODY = CLEAN.partition("\n")[2]


def cells(table):
    return {name: table.column(name).tolist() for name in table.columns}


MESSY = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.rstrip(),
    "padded": CLEAN.replace(",", " ,  "),
    "quoted": CLEAN.replace("New York", '"New York"').replace("label", '"label"'),
    "padded and quoted": CLEAN.replace("New York", '  "New York" ').replace("12", '   "12"'),
    "blank lines": "\n,,\n" + CLEAN.replace("\n0", "\n\n  \n0") + "\n \n",
    "old Mac": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "two colons": CLEAN.replace(",", "::"),
    "delimiters that end the rows": CLEAN.replace("\n", ",\n").replace("price,", "price"),
    "a delimiter that ends the header": CLEAN.replace("price", "price,"),
    "header again": CLEAN.replace("\n0", "\nlabel,city,price\n0"),
    "header again, quoted": CLEAN.replace("\n0", '\n"label","city","price"\n0'),
    "header again, in capitals": CLEAN.replace("\n0", "\nlabel,City, PRICE\n0"),
    "header again, marked and quoted": CLEAN.replace("\n0", '\n\ufeff"Label","city",price\n0'),
    "header again, ended by a delimiter": CLEAN.replace("\n0", "\nLABEL,city,price,\n0"),
    "title with a comma": "Clicks, May\n" + CLEAN,
    "padded title with a comma": "Clicks,May,\n,,\n" + CLEAN,
    "title with a quote": '"Spring" campaign\n' + CLEAN,
    "title of two lines": '"Clicks\nin May"\r\n' + CLEAN,
    "exponents": CLEAN.replace("12", "1.200000000000000000e+01").replace("3.5", "3.500000000000000000e+00"),
    "decomposed": CLEAN.replace("ö", "o\u0308"),
    "title": "Clicks in May\n\n" + CLEAN,
    "padded title": "\ufeffClicks,,\r\n,,\r\n\r\n" + CLEAN.replace("\n", "\r\n"),
    "floats": CLEAN.replace("12", "12.00").replace("\n1,", "\n1.0,"),
}


@pytest.mark.parametrize("content", MESSY.values(), ids=MESSY)
def test_a_messy_file_gives_the_clean_result(file, content):
    assert cells(read(file(content))) == CELLS


@pytest.mark.parametrize("name", ["a.csv.gz", 'it\'s "a".csv', "r[o]w?*.csv", "label=9/a.txt"])
def test_a_path_is_one_file(file, name):
    file(CLEAN.replace("12", "13"), "rows.csv")  # which the pattern would match
    assert cells(read(file(CLEAN, name))) == CELLS


def test_names_stay_text(file, fit, encode):
    names = ['a"; DROP TABLE rows; --', "it's", "*", "i", "I", "c0"]
    frame = pd.DataFrame({"label": [0, 1]} | {name: ["x'", 'y"'] for name in names})
    table = read(file(frame.to_csv(index=False)))
    encoder = fit(table, crosses=[names[:2]], multi={"*": "'"}, max_slots=1)
    assert [field.name for field in encoder.fields] == [*names, "*".join(names[:2])]
    assert encode(encoder, table).ids.tolist() == [[1] * 7, [2] * 7]


def test_a_file_with_no_header(file):
    table = read(file(BODY))
    assert cells(table) == dict(zip(["c0", "c1", "c2"], CELLS.values(), strict=True))
    assert table.column(2).tolist() == table.column("2").tolist() == CELLS["price"]
    assert cells(read(file(BODY), columns=list(CELLS))) == CELLS
    assert cells(read(file("1 20\n1 30\n", "pairs.txt"))) == {"c0": ["1", "1"], "c1": ["20", "30"]}
    assert len(read(file("1,unknown\n0,5\n1,6\n"))) == 3
    assert len(read(file("click,Rome,tv\nview,Rome,pc\nclick,Oslo,pc\n"))) == 3
    assert read(file("click,city,on\nclick,Rome,pc\nclick,city,on\n")).columns == ["click", "city", "on"]


def test_a_first_row_of_words_is_not_lost(file):
    ids = file("u0,i7\nu1,i22\nu2,i3\n")
    assert len(read(ids)) == len(read(ids, columns=["user", "item"])) == 3
    with pytest.raises(ValueError, match="may be names or data: set header"):
        read(file("ann,tea\nbob,jam\n"), columns=["user", "item"])
    assert cells(read(file("0,s0,Mozilla (X11; Linux)\n" * 3)))["c1"] == ["s0"] * 3


def test_options_override_what_is_inferred(file):
    assert cells(read(file("1:2\n3:4\n"), delimiter=":", header=True)) == {"1": ["3"], "2": ["4"]}
    assert cells(read(file("from,May\n" + CLEAN), skip=1)) == CELLS
    assert cells(read(file(CLEAN.replace(",", ";").replace(".", ",")), decimal=",")) == CELLS
    assert read(file('y\tt\n1\t"Ran" (1985)\n'), quote="").column("t").tolist() == ['"Ran" (1985)']


def test_a_later_file_is_read_like_the_first(file, fit):
    like = json.loads(json.dumps(fit(read(file(BODY), columns=list(CELLS))).layout))
    assert cells(read(file(BODY), like=like)) == CELLS
    assert cells(read(file(CLEAN), like=like)) == CELLS
    assert cells(read(file("Rome,\nOslo,\n"), like=like)) == {"city": ["Rome", "Oslo"], "price": ["", ""]}
    assert cells(read(pd.DataFrame([["Rome", 2]]), like=like)) == {"city": ["Rome"], "price": ["2"]}
    with pytest.raises(ValueError, match="4 columns, but 3 are expected"):
        read(file("1,2,3,4\n"), like=like)


def test_a_first_row_with_one_value_is_not_a_title(file):
    like = {**read(file("1,a,b\n0,c,d\n")).layout, "label": "c0"}
    assert cells(read(file("a,\nc,d\ne,g\n"), like=like)) == {"c1": ["a", "c", "e"], "c2": ["", "d", "g"]}


def test_bare_columns_of_a_frame_keep_their_numbers():
    frame = pd.DataFrame([[1, "a", "b"]])
    assert cells(read(frame[[2, 1]], like=read(frame).layout)) == {"c2": ["b"], "c1": ["a"]}


def test_stray_quotes_do_not_merge_rows(file):
    path = file('y\tquery\n0\ttv\n1\t"big\n0\tred\n1\t12"\n')
    with pytest.raises(ValueError, match="line 3: a quoted cell seems to take in the rows below"):
        read(path)
    assert (len(read(path, quote="")), len(read(path, quote='"'))) == (4, 2)
    assert len(read(file('y\tquery\n1\t"two\nlines"\n'))) == 1


def test_types_that_only_pandas_has():
    frame = pd.DataFrame(
        {
            "band": pd.cut([1, 9], [0, 5]),
            "month": pd.period_range("2024-01", periods=2, freq="M"),
            "n": pd.arrays.SparseArray([0, 1]),
        }
    )
    assert cells(read(frame)) == cells(read(frame.astype(object)))
    assert read(frame).column("band").tolist() == ["(0, 5]", ""]


def test_the_index_that_pandas_writes_is_not_a_feature(file, fit, tmp_path):
    frame = pd.DataFrame({"label": np.arange(300) // 150, "a": "x"}).sample(30, random_state=0)
    frame.to_parquet(tmp_path / "rows.parquet")
    for source in (tmp_path / "rows.parquet", file(frame.to_csv()), pd.read_csv(tmp_path / "rows.csv")):
        assert [field.name for field in fit(read(source)).fields] == ["a"]


def test_a_replaced_header_and_a_named_delimiter_carry_over(file):
    like = read(file("Y:A:B\n1:x:z\n"), columns=["label", "a", "b"], delimiter=":").layout
    assert cells(read(file("B:A\nz:x\n"), like=like)) == {"b": ["z"], "a": ["x"]}
    frame = pd.DataFrame({"b": ["z"], "a": ["x"], "label": [1]})
    assert read(frame, like=like, columns=like["columns"]).columns == ["b", "a", "label"]
    assert read(file("id:B:A\n7:z:x\n"), like=like, columns=like["columns"]).columns == ["id", "b", "a"]


def test_typed_cells_read_as_their_text(file, tmp_path):
    text = "n,x,flag,long,code,cat\n12,0.1,TRUE,12345678901234567890,007,a\n,2.5,False,,7,\n"
    frame = pd.DataFrame(
        {
            "n": [12.0, np.nan],
            "x": np.array([0.1, 2.5], np.float32),
            "flag": [True, False],
            "long": pd.Series([12345678901234567890, None], dtype=object),
            "code": [" 007", "7"],
            "cat": pd.Categorical(["a", None]),
        }
    )
    expected = cells(read(file(text)))
    assert expected["long"] == ["12345678901234567890", ""]
    assert cells(read(frame)) == expected
    frame.astype({"long": "UInt64"}).to_parquet(tmp_path / "it's [a] table")
    assert cells(read(tmp_path / "it's [a] table")) == expected
    assert frame["long"].dtype == object


def test_a_row_of_empty_cells_is_scored_but_not_learned_from(file, fit, encode, caplog):
    for source in (
        pd.DataFrame({"label": [1, None, 0], "a": ["x", None, "y"]}),
        file("label,a\n1,x\n , \n\n0,y\n"),
    ):
        table = read(source)
        assert encode(fit(table), table, labelled=False).ids.tolist() == [[1], [0], [2]]
        assert encode(fit(table), table).labels.tolist() == [1, 0]
    assert "line 3: skipped 1 empty rows" in caplog.text
    assert cells(read(file(",\n1,x\n0,y\n")))["c1"] == ["", "x", "y"]


def test_a_file_of_one_column(file):
    like = read(file("label,tags\n1,a\n")).layout
    assert cells(read(file('tags\na|b\n\n""\nc|d\n'), like=like)) == {"tags": ["a|b", "", "", "c|d"]}


def test_a_first_row_with_an_expected_name_is_a_header(file):
    path = file("Clicked,2023,2024\n1,5,6\n0,7,8\n")
    assert read(path, expect=["clicked"]).columns == ["Clicked", "2023", "2024"]
    assert len(read(file("click,1\nview,2\nclick,3\n"), expect=["click"])) == 3


def test_names_match_in_any_letter_case_unless_that_is_ambiguous(file, fit, encode):
    assert read(file(CLEAN)).column("CITY").tolist() == CELLS["city"]
    table = read(file("label,ab,AB\n1,x,y\n"))
    with pytest.raises(ValueError, match=r"no column 'Ab'\. Did you mean 'ab' or 'AB'"):
        table.column("Ab")
    with pytest.raises(ValueError, match="one column where training had 'ab' and 'AB'"):
        encode(fit(table), read(file("label,ab\n1,x\n")))


def test_decimal_commas(file):
    table = read(file("n;ip\n1.250;10.100.100.100\n3,5;a\n-2.000,5 €;b\n"), decimal=",")
    assert cells(table) == {"n": ["1250", "3.5", "-2000.5 €"], "ip": ["10.100.100.100", "a", "b"]}
    assert cells(read(file("n,ip\n1.250,a\n"), like=table.layout))["n"] == ["1.250"]
    with pytest.raises(ValueError, match="thousands or decimals"):
        read(file("n;a\n1.250;x\n3.5;x\n"), decimal=",")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_asked_for_and_carries_over(file, encoding):
    path = file(CLEAN.encode(encoding))
    with pytest.raises(ValueError, match='set encoding, as to "cp1252" or "utf-16"'):
        read(path)
    table = read(path, encoding=encoding)
    assert cells(table) == cells(read(path, like=table.layout)) == CELLS


@pytest.mark.parametrize("seed", range(30))
def test_any_table_comes_back_wherever_the_blocks_end(file, monkeypatch, seed):
    rng = random.Random(seed)
    delimiter, end = rng.choice([",", ";", "\t", "::"]), rng.choice(["\n", "\r\n"])
    pieces = ["a", "é", "b c", delimiter, '"', "\n", "'"][: rng.randint(3, 7)]
    rows = [[f"x{''.join(rng.choices(pieces, k=rng.randint(0, 3)))}x" for _ in range(3)] for _ in range(40)]

    def written(cell):
        quoted = rng.random() < 0.1 or any(mark in cell for mark in (delimiter, '"', "\n"))
        return '"' + cell.replace('"', '""') + '"' if quoted else cell

    text = "".join(delimiter.join(map(written, row)) + end for row in [["label", "p", "q"], *rows])
    block = rng.randint(1, 90)
    monkeypatch.setattr(
        delimited, "blocks", lambda path, encoding, size=block: files.blocks(path, encoding, size)
    )
    monkeypatch.setattr(_store, "_BATCH_BYTES", 500)
    assert list(map(list, zip(*cells(read(file(text), quote='"')).values(), strict=True))) == rows


FAULTS = [
    (CLEAN + "1,Rome\n", "line 5: expected 3 cells separated by ',', found 2"),
    (CLEAN + '\n1,"two\nlines",3\n1,a,2,3\n', "line 8: expected 3 cells .* found 4"),
    ("label,city,price\n1\n" + BODY, "line 2: expected 3"),
    ("1\n" + BODY, "line 1: expected 3"),
    (CLEAN + BODY * 1000 + "0,x\n" + BODY, "line 3005"),
    (CLEAN + '1,"Rome,3\n' + BODY, "line 5: a quoted cell is not closed"),
    ("Clicks, May\n" + CLEAN.replace("label", "y"), "line 2: expected 2 cells .* found 3.* set skip"),
    (CLEAN + '1,"Ran" (1985),3\n', "line 5: a quoted cell is not closed"),
    (CLEAN + f"1,{'x' * (2 << 20)}x,3\n", "line 5: a cell is longer than the limit of 2 MiB"),
    ("a," * 10_000 + "label\n", "10,001 columns, and the limit is"),
    ('{"label": 1, "a": "x"}\n', "JSON Lines, which is not read"),
    (CLEAN.replace("city", "price"), "2 columns named 'price'"),
    (CLEAN.encode("latin-1"), "not UTF-8"),
    (("label,city,price\n" + "1,a,2\n" * 5000 + BODY).encode("latin-1"), "not UTF-8"),
    ("\n\n", "is empty"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named(file, content, message):
    with pytest.raises(ValueError, match=message):
        read(file(content))


def test_a_cut_gzip_file_is_refused(file):
    path = file("label,a\n" + "".join(f"1,{n * n}\n" for n in range(20_000)), "rows.csv.gz")
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(ValueError, match="not a whole gzip file"):
        read(path)


def test_bad_sources_and_options(file, tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        read(tmp_path / "absent.csv")
    for source, options, message in [
        ("/dev/null", {}, "not a regular file"),
        ([1], {}, "must be a path, a list of paths, a DataFrame"),
        ({"a": [1], "b": [1, 2]}, {}, "differ in length"),
        (file(CLEAN, "a.XLSX"), {}, "an Excel or OpenDocument workbook, which is not read"),
        (file(CLEAN, "a.jsonl.gz"), {}, "JSON Lines, which is not read"),
        (file(b"PK\3\4", "table"), {}, "an archive"),
        (file(CLEAN), {"encoding": "elvish"}, "no encoding 'elvish'"),
        (file(CLEAN, "a.parquet"), {}, "cannot be read as Parquet"),
        (file(CLEAN), {"format": "xlsx"}, "format must be one of"),
        (file(CLEAN), {"delimiter": "||"}, "one character"),
        (file(CLEAN), {"quote": ","}, "must not be a delimiter"),
        (file(CLEAN), {"header": "no"}, "true or false"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(source, **options)
    with pytest.raises(ValueError, match=r"no column 'citty'\. Did you mean 'city'"):
        read(file(CLEAN)).column("citty")


def test_splits():
    table = read(pd.DataFrame({"n": range(100)}))

    def rows(table, **options):
        return [part.column("n").astype(int).tolist() for part in table.split(0.2, 0.1, **options)]

    parts = rows(table, seed=1)
    assert list(map(len, parts)) == [70, 20, 10]
    assert sorted(np.concatenate(parts)) == list(range(100))
    assert all(part == sorted(part) for part in parts)
    assert parts == rows(table, seed=1) != rows(table, seed=2)
    assert rows(table, ordered=True) == [list(range(70)), list(range(70, 90)), list(range(90, 100))]
    assert rows(table.split(0.2, 0.1, seed=1)[2], ordered=True)[0] == parts[2][:7]
    assert list(map(len, table.split(0.001, 0))) == [99, 1, 0]
    with pytest.raises(ValueError, match="sum to below 1"):
        table.split(0.5, 0.5)
    with pytest.raises(ValueError, match="too few to split"):
        read(pd.DataFrame({"n": [1, 2]})).split()


def test_the_temporary_copy_has_no_name_to_leave_behind(file, monkeypatch, tmp_path):
    path = file(CLEAN)
    monkeypatch.setattr(_store, "_BATCH_BYTES", 1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    table = read([path, path])
    assert table._store._file
    assert table.column("city").tolist() == 2 * CELLS["city"]
    assert list(tmp_path.iterdir()) == [path]
