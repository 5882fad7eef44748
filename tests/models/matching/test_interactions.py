"""Negative sampling and neighbour lists."""

import math

import pytest
import torch

from fastctr.models.matching import Interactions, _neighbours
from tests.support.probes import run_python

METHODS = ["direct", "knn", "community"]


def interactions(seen, num_items):
    """From each user's items, shuffled and with every pair twice."""
    pairs = torch.tensor([(user, item) for user, items in enumerate(seen) for item in items] * 2)
    return Interactions(len(seen), num_items, *pairs[torch.randperm(len(pairs))].T)


def transposed(seen, num_items):
    return [{user for user, items in enumerate(seen) if item in items} for item in range(num_items)]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


EVERY_SUBSET = [{item for item in range(5) if bits >> item & 1} for bits in range(32)]


def test_contains():
    data, users = interactions(EVERY_SUBSET, 5), torch.arange(32)
    assert len(data) == 80
    found = data.contains(users, torch.arange(5).expand(32, -1))
    assert found.tolist() == [[item in items for item in range(5)] for items in EVERY_SUBSET]
    assert torch.equal(data.contains(users.int(), torch.full((32,), 4)), found[:, 4])


def assert_uniform(drawn, allowed):
    counts = drawn.bincount(minlength=5).tolist()
    assert {item for item, count in enumerate(counts) if count} == allowed
    mean = len(drawn) / len(allowed)
    assert all(abs(counts[item] - mean) < 5 * math.sqrt(mean) for item in allowed)


def test_negatives_are_uniform_over_the_unseen_items():
    drawn = interactions(EVERY_SUBSET, 5).sample_negatives(torch.arange(31), 4000)
    for row, items in zip(drawn, EVERY_SUBSET[:31], strict=True):
        assert_uniform(row, set(range(5)) - items)


def test_distinct_negatives_are_uniform_in_each_column():
    data = interactions(EVERY_SUBSET, 5)
    for user in (0, 4, 17):
        drawn = data.sample_negatives(torch.full((4000,), user), 3, distinct=True)
        assert (drawn.sort().values.diff() > 0).all()
        for column in drawn.T:
            assert_uniform(column, set(range(5)) - EVERY_SUBSET[user])


def test_too_few_unseen_items():
    data = interactions(EVERY_SUBSET, 5)
    with pytest.raises(ValueError, match="user 31 has seen all 5 items"):
        data.sample_negatives(torch.arange(32))
    with pytest.raises(ValueError, match="user 7 has 2 unseen items, too few for 3 distinct"):
        data.sample_negatives(torch.arange(9), 3, distinct=True)


def test_int32_ids_whose_keys_pass_2_to_the_31():
    users, items = torch.tensor([[99_999], [2**31 - 2]], dtype=torch.int32)
    data = Interactions(100_000, 2**31 - 1, users, items)
    assert data.contains(users, torch.stack([items, items - 1], 1)).tolist() == [[True, False]]
    drawn = data.sample_negatives(users, 100)
    assert 0 <= drawn.min() < 2**30 < drawn.max() < items


@pytest.mark.parametrize("method", METHODS)
def test_no_pairs(method):
    data = Interactions(2, 3, torch.arange(0), torch.arange(0))
    assert set(data.sample_negatives(torch.arange(2), 50).flatten().tolist()) == {0, 1, 2}
    assert data.sample_negatives(torch.arange(0), 4, distinct=True).shape == (0, 4)
    assert [lists.tolist() for lists in data.neighbours(2, method=method)] == [[[-1, -1]] * 2, [[-1, -1]] * 3]


@pytest.mark.parametrize("method", [*METHODS, "negatives", "distinct"])
def test_the_generator_alone_decides(method):
    data = interactions(EVERY_SUBSET, 9)

    def draw(seed):
        if method in METHODS:
            return torch.cat(data.neighbours(4, method=method, generator=seeded(seed)))
        return data.sample_negatives(
            torch.arange(32), 4, distinct=method == "distinct", generator=seeded(seed)
        )

    state = torch.get_rng_state()
    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert torch.equal(torch.get_rng_state(), state)


def test_direct_neighbours_are_the_partners():
    found = interactions(EVERY_SUBSET, 6).neighbours(300)
    for lists, partners in zip(found, (EVERY_SUBSET, transposed(EVERY_SUBSET, 6)), strict=True):
        assert [set(row) for row in lists.tolist()] == [each or {-1} for each in partners]


def test_knn_tops_short_lists_up_by_cosine(monkeypatch):
    monkeypatch.setattr(_neighbours, "_BLOCK", 100)
    size, by_user = 5, [set(row.nonzero()[:, 0].tolist()) for row in torch.rand(30, 24) < 0.12]
    by_user += [set(), {24}, set(range(9))]
    by_item = transposed(by_user, 25)
    found = interactions(by_user, 25).neighbours(size, method="knn")
    for lists, own_of, theirs_of in zip(found, (by_user, by_item), (by_item, by_user), strict=True):
        for row, own in zip(lists.tolist(), own_of, strict=True):
            kept = min(size, len(own))
            assert len(set(row[:kept]) & own) == kept
            if not own:
                assert row == [-1] * size
                continue
            anchor = theirs_of[row[0]]
            cosine = {
                other: len(anchor & theirs) / math.sqrt(len(anchor) * len(theirs))
                for other, theirs in enumerate(theirs_of)
                if other not in own and anchor & theirs
            }
            best = sorted(cosine.values(), reverse=True)[: size - kept]
            added = row[kept : kept + len(best)]
            assert [cosine[other] for other in added] == pytest.approx(best)
            assert len(set(added)) == len(added)
            assert row[kept + len(best) :] == [-1] * (size - kept - len(best))


@pytest.mark.parametrize("size", [3, 6])
def test_community_neighbours_come_from_the_nodes_own_block(size):
    """Two full blocks with one edge between them, a user with no items and an item with no users."""
    items, users = (
        [{1, 2, 3, 4}] * 4 + [{5, 6, 7, 8}] * 4 + [set()],
        [set()] + [{0, 1, 2, 3}] * 4 + [{4, 5, 6, 7}] * 4,
    )
    data = interactions([items[0] | {5}, *items[1:]], 9)
    found = data.neighbours(size, method="community", generator=seeded(0))
    for row, block in zip(torch.cat(found).tolist(), items + users, strict=True):
        kept = min(size, len(block))
        assert len(set(row[:kept]) & block) == kept
        assert row[kept:] == [-1] * (size - kept)


def test_bad_arguments():
    ids = torch.arange(3)
    data = Interactions(3, 3, ids, ids)
    for call, error, message in [
        (lambda: Interactions(2, 3, ids, ids), IndexError, "users must be from 0 to 1, got 2"),
        (lambda: Interactions(3, 3, ids, ids - 1), IndexError, "items must be from 0 to 2, got -1"),
        (lambda: Interactions(3, 3, ids, ids[:1]), ValueError, r"items must be \[B\] with B = 3"),
        (lambda: Interactions(3, 3, ids.float(), ids), ValueError, "users must be int32 or int64"),
        (lambda: data.contains(ids, ids + 1), IndexError, "items must be from 0 to 2, got 3"),
        (lambda: data.sample_negatives(ids - 1), IndexError, "users must be from 0 to 2, got -1"),
        (lambda: data.sample_negatives(ids, 0), ValueError, "count must be"),
        (lambda: data.neighbours(0), ValueError, "size must be"),
        (lambda: data.neighbours(method="louvain"), ValueError, "method must be one of"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_importing_needs_torch_and_numpy_alone():
    modules = run_python("import sys, fastctr.models.matching, fastctr.training; print(*sys.modules)").split()
    assert not {"networkx", "scipy", "sklearn", "pyarrow", "safetensors", "matplotlib"} & set(modules)
