"""Top-k over all items."""

import math

import pytest
import torch
from torch.testing import assert_close

from fastctr import models
from fastctr.models.matching import Interactions
from tests.support.probes import peak_bytes

from .variants import ITEMS, USERS, Variant, each_model

PAIRS = (
    [(0, item) for item in range(ITEMS)] + [(1, item) for item in range(2, ITEMS)] + [(2, 0), (2, 8), (5, 4)]
)
SEEN = Interactions(USERS, ITEMS, *torch.tensor(PAIRS).T)


@each_model
@pytest.mark.parametrize(("k", "chunk_size", "seen"), [(3, 7, SEEN), (ITEMS + 2, None, SEEN), (1, 20, None)])
def test_it_is_the_head_of_the_full_ranking(variant, k, chunk_size, seen):
    model, users = variant.drawn().double(), torch.tensor([5, 0, 1, 2, 3, 2, 4])
    context = {"previous": torch.randint(ITEMS, (7,))} if variant.name == "TransRec" else {}
    scores, items = model.recommend(users, k, seen=seen, chunk_size=chunk_size, **context)
    assert not scores.requires_grad
    table = model.eval()(users, torch.arange(ITEMS).expand(7, -1), **context).tolist()
    for row, user in enumerate(users.tolist()):
        allowed = [item for item in range(ITEMS) if seen is None or (user, item) not in PAIRS]
        best = sorted((table[row][item] for item in allowed), reverse=True)[:k]
        found, padding = items[row, : len(best)].tolist(), k - len(best)
        assert scores[row].tolist() == pytest.approx(best + [-math.inf] * padding)
        assert [table[row][item] for item in found] == pytest.approx(best)
        assert len(set(found) & set(allowed)) == len(best)
        assert items[row, len(best) :].tolist() == [-1] * padding


@pytest.mark.parametrize("chunk_size", [1, 5, None])
def test_ties_go_to_the_lower_id(chunk_size):
    model = models.GMF(USERS, ITEMS, init_std=0.0)
    _, items = model.recommend(torch.tensor([2, 3]), 3, seen=SEEN, chunk_size=chunk_size)
    assert items.tolist() == [[1, 2, 3], [0, 1, 2]]


def test_it_scores_in_eval_mode_and_restores_each_modules_own():
    model, users = Variant("MLP").drawn(dropout=0.5, batch_norm=True), torch.arange(USERS)
    model.mlp.layers[0].eval()
    modes = [module.training for module in model.modules()]
    found = model.recommend(users, 3)
    assert [module.training for module in model.modules()] == modes
    assert_close(found, model.eval().recommend(users, 3))


def test_no_users_and_autocast():
    model = Variant("MLP").drawn()
    assert [t.shape for t in model.recommend(torch.arange(0), 3, seen=SEEN)] == [(0, 3), (0, 3)]
    with torch.autocast("cpu", torch.bfloat16):
        assert model.recommend(torch.arange(2), 3)[0].dtype == torch.float32


def test_memory_does_not_grow_with_the_users_or_the_items():
    def peak(num_users, num_items):
        model, users = models.GMF(num_users, num_items), torch.arange(num_users)
        seen = Interactions(num_users, num_items, users, users)
        return peak_bytes(lambda: model.recommend(users, 2, seen=seen, chunk_size=4096), torch.device("cpu"))

    assert peak(256, 1024) < 1.2 * peak(64, 128)


def test_bad_arguments():
    model, users = models.GMF(USERS, ITEMS), torch.arange(2)
    for options, error, message in [
        ({"k": 0}, ValueError, "k must be"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be"),
        ({"seen": PAIRS}, TypeError, "seen must be an Interactions"),
        ({"seen": Interactions(2, 2, users, users)}, ValueError, "seen must have 6 users and 9 items"),
    ]:
        with pytest.raises(error, match=message):
            model.recommend(users, **options)
    with pytest.raises(IndexError, match=r"'users'.*got 6"):
        model.recommend(users + 5)
    with pytest.raises(ValueError, match="seen needs users"):
        models.TransRec(USERS, ITEMS).recommend(None, previous=users, seen=SEEN)
