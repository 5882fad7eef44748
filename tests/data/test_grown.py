"""An encoder that grows keeps all that it knew."""

import numpy as np
import pandas as pd
import pytest

from fastctr.data import Encoder, Features, read


def day(first, rows=3000):
    """A column of each kind, whose values are numbered from `first`."""
    n = first + np.random.default_rng(first).integers(60, size=rows)
    return pd.DataFrame(
        {
            "label": n % 2,
            "site": [f"s{x}" for x in n],
            "hashed": [f"h{x}" for x in n],
            "count": n * 3,
            "code": n + 0.25,
            "price": n + np.random.default_rng(0).random(rows),
            "at": pd.Timestamp("2024-01-01") + pd.to_timedelta(n, "h"),
            "tags": [f"t{x}|t{x + 1}" for x in n],
        }
    )


def arrays(encoder, source, folder):
    return next(encoder.encode(read(source), folder).batches(10**6))


@pytest.mark.parametrize("rows", [5, 3000])
def test_known_values_keep_their_ids_and_new_ones_come_last(rows, tmp_path):
    features = Features(hashed={"hashed": 7}, crosses=[["site", "count"]])
    first = second = Encoder.fit(read(day(0)), features=features)
    for start in (30, 80):
        second = second.grown(read(day(start)))
    second.save(tmp_path)
    second = Encoder.load(tmp_path)

    before, after = (arrays(each, day(0)[:rows], tmp_path / "rows") for each in (first, second))
    assert after.ids.equal(before.ids)
    assert after.values.equal(before.values)
    growth = {new.name: new.size - old.size for old, new in zip(first.fields, second.fields, strict=True)}
    assert growth == dict.fromkeys(["site", "count", "code", "at", "tags", "site*count"], 80) | {
        "hashed": 0,
        "price": 0,
    }

    before, after = (arrays(each, day(80)[:rows], tmp_path / "rows") for each in (first, second))
    sizes = np.repeat([field.size for field in first.fields], [field.slots for field in first.fields])
    is_new = after.ids.numpy() >= sizes
    assert (is_new.sum(1) == 7).all()
    assert (np.where(is_new, 0, after.ids) == before.ids.numpy()).all()
    assert after.values.equal(before.values)


def test_a_rare_new_value_stays_unknown():
    encoder = Encoder.fit(read({"label": [0, 1, 0, 1], "site": list("aabb")}))
    later = read({"site": list("accd")})
    assert [encoder.grown(later, min_count=count).fields[0].size for count in (1, 2, 3)] == [5, 4, 3]


def test_a_new_index_of_libffm_gets_a_scale_and_a_known_one_keeps_its_own(tmp_path):
    one, two = tmp_path / "one.libffm", tmp_path / "two.libffm"
    one.write_text("1 0:1:10 1:5:1\n0 0:1:1000 1:5:1\n")
    two.write_text("1 0:1:200 0:2:4 1:5:1\n0 0:1:300 0:2:16 1:5:1\n")
    batch = arrays(Encoder.fit(read(one)).grown(read(two)), two, tmp_path / "rows")
    assert batch.ids[0].tolist() == [1, 2, 0, 0, 1]
    np.testing.assert_allclose(batch.values[:, :2], [[2, 0.5], [3, 2]], rtol=1e-6)
