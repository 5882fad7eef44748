import gzip

import pytest
from train_csv import main, read_clicks

CLEAN = 'y,city,item\n1,Oslo,007\n0,"Paris, TX",7\n1,Oslo,\n'
SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "padded": ' y , city, item\n1 ,Oslo , 007\n 0, "Paris, TX" ,7 \n1, Oslo, \n',
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n , ,\n"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "line break in a cell": CLEAN.replace(", TX", ",\nTX"),
    "label last": 'city,item,y\nOslo,007,1.0\n"Paris, TX",7,0.0\nOslo,,1.0',
    "an index with no name": ',y,city,item\n0,1,Oslo,007\n1,0,"Paris, TX",7\n2,1,Oslo,\n',
    "numbered names": CLEAN.replace("city,item", "c1,c2"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
@pytest.mark.parametrize(("name", "pack"), [("log.csv", bytes), ("log.csv.gz", gzip.compress)])
def test_untidy_files_give_the_clean_result(text, name, pack, tmp_path):
    (tmp_path / name).write_bytes(pack(text.encode()))
    ids, labels, field_sizes = read_clicks(tmp_path / name, "y")
    assert (ids.tolist(), labels.tolist(), field_sizes) == ([[1, 2], [2, 3], [1, 1]], [1, 0, 1], [3, 4])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"y,a\n", "no rows"),
        (b"click,a\n1,x\n", "no column 'y'. Its columns are: click, a"),
        (b"y,y\n1,1\n", "2 columns named 'y'"),
        (b"y;a\n1;x\n", "no column 'y'. Its columns are: y;a"),
        (b"y,a\n1,x\n2,x\n", "line 3: the label 'y' is '2', which is not 0/1"),
        (b"y,a\n\n1,x\n0,x,extra\n", "line 4: expected 2 cells separated by ',', found 3"),
        (b'y,a\n1,"open\n0,x\n1,z\n', "line 2: .*quote"),
        (b"y,a\n1,caf\xe9\n", "not UTF-8"),
        (b"y,a\n" + b"1,x\n" * 20, "needs both labels"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / "log.csv"), "--label", "y"])


def test_trains_on_a_file(tmp_path, capsys):
    rows = [f"{n % 2}\t{n % 2}\t{n % 7}" for n in range(200)]
    (tmp_path / "log.tsv").write_text("\n".join(["label\ta\tb", *rows]))
    main([str(tmp_path / "log.tsv"), "--delimiter", r"\t", "--epochs", "2"])
    text = capsys.readouterr().out
    assert text.startswith("200 rows, 2 fields, 50.0% positive")
    assert text.count("validation AUC") == 4
