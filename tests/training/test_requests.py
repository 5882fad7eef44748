"""A loaded model on rows in memory."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from fastctr.training import load, predict
from fastctr.training._tasks.ctr import trained as module

from .clicks import fit
from .test_warm_start import day


@pytest.fixture(scope="module")
def folder():
    return fit(day(0), None, "DeepFM")


@pytest.mark.parametrize("form", ["list", "records", None])
def test_a_request_reads_no_table_and_gets_the_scores_and_inputs_of_a_file(
    form, folder, tmp_path, monkeypatch
):
    trained, rows = load(folder), day(1, 50)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    scores, inputs = trained.predict(tmp_path / "rows.csv"), trained.inputs(tmp_path / "rows.csv")
    monkeypatch.delattr(module, "read")
    request = rows if form is None else rows.to_dict(form)
    np.testing.assert_allclose(trained.predict(request), scores, rtol=1e-5)
    assert trained.inputs(request).keys() == inputs.keys()
    for name, array in trained.inputs(request).items():
        np.testing.assert_array_equal(array, inputs[name], strict=True)


def test_a_single_value_serves_every_row_and_unknown_values_warn_once(folder, caplog):
    trained = load(folder)
    request = {"user": "new", "item": ["i0", "i1", "i2"], "price": 5, "count": None, "tags": "t0|t1"}
    for _ in range(3):
        scores = trained.predict(request)
    assert [record.message for record in caplog.records] == ["unknown values: 3 in user, 3 in count"]
    np.testing.assert_allclose(scores, predict(folder, pd.DataFrame(request), header=True), rtol=1e-5)


@pytest.mark.parametrize("other", [[], ["x", "y", "z"], {"a": 1}])
def test_a_key_that_the_model_does_not_read_makes_no_difference(other, folder):
    trained = load(folder)
    for request in (day(0, 2).to_dict("list"), day(0, 1).to_dict("records")[0]):
        assert trained.predict(request | {"experiments": other}).tolist() == trained.predict(request).tolist()


def test_a_masked_cell_is_missing(folder):
    trained, rows = load(folder), day(0, 2).to_dict("list")
    masked = trained.predict(rows | {"price": np.ma.array([4.5, 9.5], mask=[False, True])})
    assert masked.tolist() == trained.predict(rows | {"price": [4.5, None]}).tolist()


def test_a_bad_request_is_named(folder):
    trained, rows = load(folder), day(0, 3).to_dict("list")
    with pytest.raises(ValueError, match="row 2: 'free' in column 'price' is not a finite number"):
        trained.predict(rows | {"price": [1, "free", 2]})
    with pytest.raises(ValueError, match="has no column 'user'"):
        trained.predict({name: cells for name, cells in rows.items() if name != "user"})
    with pytest.raises(ValueError, match="differ in length: 2 in 'price', 3 in 'user'"):
        trained.predict(rows | {"price": [1, 2]})
    with pytest.raises(ValueError, match="not an iterator"):
        trained.predict(rows | {"user": map(str, rows["user"])})
    assert trained.predict({name: [] for name in rows}).shape == (0,)


def test_threads_share_a_model(folder):
    requests = [day(n % 3, 1 + n).to_dict("list") for n in range(60)]
    expected, trained = list(map(load(folder).predict, requests)), load(folder)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            found = list(pool.map(trained.predict, requests))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate(expected))
