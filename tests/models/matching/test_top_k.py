"""The selection behind `recommend`, against a stable sort of all the scores."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from fastctr import models
from fastctr.models.matching import Interactions, _inner_top_k
from fastctr.models.matching._top_k import top_k
from tests.support.probes import peak_bytes

USERS, ITEMS = 12, 3001


def by_sorting(table, k):
    scores, items = functional.pad(table, (0, k), value=-math.inf).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], items[:, :k].masked_fill(scores[:, :k] == -math.inf, -1)


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def awkward_table():
    """Rows with no ties, with few, with many and with nothing else, and with NaNs and infinities."""
    table = torch.randn(USERS, ITEMS)
    for row, levels in enumerate([0, 1, 30, 1000]):
        table[row] = (table[row] * levels).round()
    for row, share in ((4, 0.001), (5, 0.1), (6, 2)):
        for special, at in ((math.nan, row), (-math.inf, row + 3)):
            table[at, torch.rand(ITEMS) < share] = special
    table[10, 5:] = -math.inf
    table[[4, 11], ::400] = math.inf
    return table


@pytest.mark.parametrize(
    ("k", "width"),
    [
        (1, 100),
        (1, ITEMS),
        (10, 100),
        (10, 1500),
        (150, 100),
        (150, ITEMS),
        (ITEMS, ITEMS),
        (ITEMS + 3, 1500),
    ],
)
def test_any_scores_come_in_the_order_of_a_stable_sort(k, width, device):
    table, chunk_size = awkward_table().to(device), USERS * width

    def score(rows, items):
        assert table[rows, items].numel() <= chunk_size
        return table[rows, items].clone()

    assert_same(top_k(score, USERS, ITEMS, k, chunk_size, table), by_sorting(table, k))


def gmf(embed_dim, distinct=ITEMS, **options):
    """Its items have `distinct` vectors between them."""
    model = models.GMF(USERS, ITEMS, embed_dim=embed_dim, init_std=1.0, **options).requires_grad_(False)
    if distinct < ITEMS:
        model.item_embedding.weight.copy_(torch.randn(distinct, embed_dim)[torch.randint(distinct, (ITEMS,))])
    return model


def all_scores(model):
    queries = model.user_embedding.weight * model.head.weight
    sums = (model.item_embedding.weight * queries[:, None]).sum(2)
    return sums if model.head.bias is None else sums + model.head.bias


def check(
    model,
    k,
):
    table, users = all_scores(model), torch.arange(USERS, device=model.head.weight.device)
    assert_close(table, model(users, torch.arange(ITEMS).to(users).expand(USERS, -1)), equal_nan=True)
    is_seen = (torch.rand(USERS, ITEMS) < torch.linspace(0, 1, USERS)[:, None] ** 0.01).to(users.device)
    is_seen[1:6] = table[1:6] > table[1:6].quantile(0.995, dim=1, keepdim=True)
    seen = Interactions(USERS, ITEMS, *is_seen.nonzero().T.cpu())
    for chunk_size in (None, 2500 * min(USERS, model.head.in_features)):
        assert_same(model.recommend(users, k, chunk_size=chunk_size), by_sorting(table, k))
        expected = by_sorting(table.masked_fill(is_seen, -math.inf), k)
        assert_same(model.recommend(users, k, seen=seen, chunk_size=chunk_size), expected)
        for user in (2, 10):
            alone = model.recommend(users[[user]], k, seen=seen, chunk_size=chunk_size)
            assert_same(alone, tuple(each[[user]] for each in expected))


@pytest.mark.parametrize(
    ("embed_dim", "dtype"), [(1, torch.float32), (37, torch.float32), (9, torch.float64)]
)
@pytest.mark.parametrize(("distinct", "k"), [(ITEMS, 40), (1000, 1), (1000, 40), (20, 10)])
def test_equal_vectors_tie_in_gmf(embed_dim, dtype, distinct, k, device):
    check(gmf(embed_dim, distinct, objective="bpr").to(device, dtype), k)


@pytest.mark.parametrize("distinct", [1000, 100])
def test_they_tie_however_the_matrix_product_rounds(distinct, monkeypatch):
    def roughly(queries, vectors):
        exact = queries.double() @ vectors.double().T
        error = (queries.abs() @ vectors.abs().T) * queries.shape[1] * torch.finfo().eps / 4
        return (exact + error * torch.empty_like(exact).uniform_(-1, 1)).float()

    model, users = gmf(32, distinct), torch.arange(USERS)
    monkeypatch.setattr(_inner_top_k.functional, "linear", roughly)
    assert_same(model.recommend(users, 5), by_sorting(all_scores(model), 5))


def test_scores_that_a_large_bias_rounds_together_tie():
    model = gmf(16)
    model.head.bias.fill_(1e7)
    check(model, 10)


def test_more_places_than_items():
    check(gmf(4), ITEMS + 5)


@pytest.mark.parametrize("name", ["item_embedding.weight", "user_embedding.weight", "head.bias"])
def test_a_nan_comes_first(name):
    model = gmf(16)
    model.get_parameter(name)[::700] = math.nan
    check(model, 10)


def test_gmf_ranks_in_its_own_dtype_under_autocast_and_in_16_bits():
    model, users = gmf(16), torch.arange(USERS)
    with torch.autocast("cpu", torch.bfloat16):
        found = model.recommend(users, 5)
    assert_same(found, model.recommend(users, 5))
    table = model.bfloat16()(users, torch.arange(ITEMS).expand(USERS, -1))
    assert_same(model.recommend(users, 5), by_sorting(table, 5))


@pytest.mark.parametrize("init_std", [1.0, 0.0])
def test_gmf_holds_a_few_numbers_for_each_pair_of_a_chunk(init_std):
    model, users = models.GMF(64, 8000, embed_dim=32, init_std=init_std), torch.arange(64)
    peak = peak_bytes(lambda: model.recommend(users, 5, chunk_size=1 << 16), torch.device("cpu"))
    assert peak < 40 << 16
