import json

import pytest

from fastctr import Field
from fastctr.data import Encoder, read


def test_libffm_fields_repeat_or_are_absent(file, fit, encode, tmp_path):
    table = read(file("\ufeff1 0:5:1 3:7:0.5 3:8:0.25\r\n\r\n# note\n0\t3:8:1  # note\r\n", "rows.txt.gz"))
    fit(table).save(tmp_path)
    encoder = Encoder.load(tmp_path)
    batch = encode(encoder, table)
    assert encoder.fields == [Field("field_0", 2), Field("field_3", 3, 2)]
    assert batch.ids.tolist() == [[1, 2, 1], [0, 1, 0]]
    assert batch.values.tolist() == [[1, 0.5, 0.25], [0, 1, 0]]
    assert batch.labels.tolist() == [1, 0]
    assert json.loads((tmp_path / "encoder.json").read_text())["features"][1] == {
        "kind": "sparse", "name": "field_3", "buckets": None, "vocabulary": ["8", "7"], "slots": 2,
        "by": "field", "first": 3, "last": 3, "scale": 1.0,
    }  # fmt: skip

    unlabelled = read(file("3:9:1 0:5:1 4:1:1\n", "later"), like=encoder.layout)
    encoded = encoder.encode(unlabelled, tmp_path, labelled=False)
    assert next(encoded.batches(1)).ids.tolist() == [[1, 0, 0]]
    assert encoded.unknown == {"field_3": 1, "new fields": 1}


def test_libfm_indices_that_keep_their_places_give_a_field_each(file, fit, encode):
    table = read(file("-1 0:1 1:4e6\n+1 2:1 1:1e6\n1 0:1\n", "rows.txt"))
    batch = encode(fit(table), table)
    assert batch.ids.tolist() == [[1, 1], [2, 1], [1, 0]]
    assert batch.values.tolist() == [[1, 1], [1, 0.25], [1, 0]]
    assert batch.labels.tolist() == [0, 1, 1]


def test_other_libfm_rows_are_cut_into_ranges_of_indices(file, fit, encode):
    table = read(file("1 0:1 10:1 20:1\n0 11:1 20:1\n1 21:1 1:1 11:1\n0\n", "rows.libfm"))
    assert encode(fit(table), table).ids.tolist() == [[1, 2, 1], [0, 1, 1], [2, 1, 2], [0, 0, 0]]


def test_faults_are_named(file, fit, encode):
    with pytest.raises(ValueError, match="line 3: expected field:index:value, got '4:1'"):
        read(file("1 0:1:1\n\n0 4:1\n", "rows.txt"))
    with pytest.raises(ValueError, match="line 2: expected index:value, got '4:x'"):
        read(file("1 0:1\n0 4:x\n", "rows.txt"))
    with pytest.raises(ValueError, match="line 3: the label 'label' is empty"):
        fit(read(file("1 0:1\n# note\n4:1\n", "rows.txt")))
    table = read(file("1 0:1\n", "rows.txt"))
    with pytest.raises(ValueError, match="numeric names columns"):
        fit(table, numeric=["features"])
    with pytest.raises(ValueError, match="read as csv, but the training data was libfm"):
        encode(fit(table), read(file("label,features\n1,2\n")))
    with pytest.raises(ValueError, match="starts with its label"):
        Encoder.fit(table, label=1)
