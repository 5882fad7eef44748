"""The compiled table of tokens, against a dict."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from fastctr import _C
from fastctr.data._arrow import TEXT
from fastctr.data._kinds import Categorical


def texts(count, seed):
    """Of few letters, so that many share their first eight bytes, or differ only in zeros at the end."""
    draw = random.Random(seed)
    return ["".join(draw.choices("a\0é", [8, 2, 1], k=draw.randrange(20))) for _ in range(count)]


@pytest.mark.parametrize("count", [0, 1, 2, 50, 20_000])
def test_each_token_finds_its_own_id_and_no_other(count):
    known = list(dict.fromkeys(texts(count, 0)))
    feature, asked = Categorical(name="x", vocabulary=known), texts(5000, 1) + known
    ids = {token: n for n, token in enumerate(known, 1)}
    expected = [ids.get(token, 0) for token in asked]
    assert feature.ids(pa.array(asked, TEXT)).tolist() == expected
    assert pickle.loads(pickle.dumps(feature)).ids(pa.array(asked, TEXT)[7:]).tolist() == expected[7:]
    assert feature.ids(pa.array([], TEXT)).tolist() == []


def test_a_number_is_found_by_its_digits():
    index = Categorical(name="x", vocabulary=["0", "-12", "", "007", str(2**53 - 1)]).index
    numbers = np.array([[-0.0, -12, np.nan, 7, 2**53 - 1]])
    assert _C.find_numbers([index], numbers).tolist() == [[1, 2, 3, 0, 5]]
    for odd in (0.5, np.inf, -(2.0**53)):
        with pytest.raises(ValueError, match="must be whole"):
            _C.find_numbers([index], np.array([[odd]]))


@pytest.mark.parametrize(("starts", "ends"), [([[0]], [[3]]), ([[-1]], [[1]]), ([[2]], [[1]]), ([0], [1])])
def test_texts_outside_the_content_are_refused(starts, ends):
    with pytest.raises(ValueError, match="each "):
        _C.find_texts([Categorical(name="x").index], b"ab", np.array(starts), np.array(ends))
