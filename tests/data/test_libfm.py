import numpy as np
import pytest

from fastctr import Field
from fastctr.data import Encoder, read


def test_libffm_fields_repeat_or_are_absent(file, fit, encode, tmp_path):
    table = read(file("\ufeff1 0:5:1 3:7:0.5 3:8:0.25\r\n\r\n# note\n0\t3:8:1  # note\r\n", "rows.txt.gz"))
    fit(table).save(tmp_path)
    assert Encoder.load(tmp_path).fields == [Field("field_0", 2), Field("field_3", 3, 4)]
    encoder = Encoder.load(tmp_path).sized_for(table)
    batch = encode(encoder, table)
    assert encoder.fields == [Field("field_0", 2), Field("field_3", 3, 2)]
    assert batch.ids.tolist() == [[1, 2, 1], [0, 1, 0]]
    assert batch.values.tolist() == [[1, 1, 0.5], [0, 2, 0]]
    assert batch.labels.tolist() == [1, 0]

    unlabelled = read(file("3:9:1 0:5:1 4:1:1\n", "later"), like=encoder.layout)
    encoded = encoder.encode(unlabelled, tmp_path, labelled=False)
    assert next(encoded.batches(1)).ids.tolist() == [[1, 0, 0]]
    assert encoded.unknown == {"field_3": 1, "new fields": 1}


def test_libfm_indices_that_keep_their_places_give_a_field_each(file, fit, encode):
    table = read(file("-1 0:1 1:1\n+1 2:1 1:1\n1 2:1 3:1\n1 0:1\n", "rows.txt"))
    encoder = fit(table)
    batch = encode(encoder, table)
    assert batch.ids.tolist() == [[1, 1], [2, 1], [2, 2], [1, 0]]
    assert batch.labels.tolist() == [0, 1, 1, 1]
    shifted = encode(encoder, read(file("1 3:1\n1 1:1 2:1\n", "later.txt")))
    assert (shifted.ids.tolist(), shifted.values.tolist()) == ([[0, 2], [2, 1]], [[0, 1], [1, 1]])


def test_neither_a_unit_nor_a_long_tail_silences_other_values(file, fit, encode):
    rows = "".join(
        f"{n % 2} qid:{n} 0:{5000 * (1 + n % 2)} 1:{1 + n % 2} 2:{1e9 if n == 0 else 1}\n" for n in range(100)
    )
    table = read(file(rows, "rows.svm"))
    values = encode(fit(table), table).values.numpy()
    np.testing.assert_allclose(values[:, 0], values[:, 1], rtol=1e-6)
    assert 0.5 < values.min() < values.max() < 30


def test_values_that_are_always_far_from_zero_are_centred(file, fit, encode):
    table = read(file("".join(f"{n % 2} 0:{2000 + 10 * (n % 2)} 1:7\n" for n in range(10)), "a.libfm"))
    np.testing.assert_allclose(encode(fit(table), table).values[:2], [[-1, 1], [1, 1]], atol=0.01)


def test_long_rows_lose_no_entry(file, fit, encode):
    table = read(
        file("".join(f"{y} " + " ".join(f"{n}:1" for n in range(20_000)) + "\n" for y in (0, 1)), "a.libfm")
    )
    assert encode(fit(table), table).values.sum(1).tolist() == [20_000, 20_000]


def test_a_later_row_keeps_more_entries_than_training_saw(file, fit, encode):
    encoder = fit(read(file("1 0:1:1\n0 0:2:1\n0 0:3:1\n", "a.ffm")))
    later = read(file("1 0:1:1 0:2:1 0:3:1\n", "b.ffm"))
    assert encode(encoder.sized_for(later), later).ids.tolist() == [[1, 2, 3]]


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
