import math

import pytest
import torch

from fastctr.models import GMF, TransRec
from fastctr.training._tasks.matching.ranking import Ranking, summarise

SHAPE = (7, 30)


def scoring(scores):
    """A model that gives every user these scores."""
    model = GMF(SHAPE[0], len(scores), embed_dim=1, objective="bpr").eval().requires_grad_(False)
    model.head.weight.fill_(1)
    model.user_embedding.weight.fill_(1)
    model.item_embedding.weight[:, 0] = torch.as_tensor(scores)
    return model


def split():
    torch.manual_seed(0)
    keys = torch.randperm(SHAPE[0] * SHAPE[1])[:90]
    pairs = torch.stack([keys // SHAPE[1], keys % SHAPE[1]])
    return pairs[:, :65], *pairs[:, 65:], torch.randint(SHAPE[1], (25,))


def test_metrics_by_hand():
    metrics = summarise(torch.tensor([0, 2, 3, math.inf]), [3, 1])
    assert metrics == pytest.approx({"hr@3": 0.5, "ndcg@3": 1.5 / 4, "hr@1": 0.25, "ndcg@1": 0.25})
    assert summarise(torch.empty(0), [5]) == {"hr@5": None, "ndcg@5": None}


@pytest.mark.parametrize("sample", [None, 29])
@pytest.mark.parametrize("depth", [1, 5, 40])
@pytest.mark.parametrize("kind", ["ties", "sequence"])
def test_ranks_among_all_items_are_those_of_a_loop(kind, depth, sample):
    history, users, items, previous = split()
    model = scoring(torch.randint(9, (30,))) if kind == "ties" else TransRec(*SHAPE).eval()
    known = {*map(tuple, history.T.tolist()), *zip(users.tolist(), items.tolist(), strict=True)}
    everything = torch.arange(30).expand(len(users), -1)
    scores = model(users, everything, *([previous] if kind == "sequence" else [])).tolist()
    expected = [
        sum(score >= row[item] for other, score in enumerate(row) if (user, other) not in known)
        for user, item, row in zip(users.tolist(), items.tolist(), scores, strict=True)
    ]
    ranks = Ranking(SHAPE, history, users, items, previous, sample, 0).ranks(model, depth)
    assert ranks.clamp(max=depth).tolist() == [min(rank, depth) for rank in expected]


@pytest.mark.parametrize("sample", [None, 10, 17])  # 17 is more than some of the users have left
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, -math.inf])
def test_a_model_that_tells_nothing_apart_has_no_hit(value, sample):
    ranks = Ranking(SHAPE, *split(), sample, 0).ranks(scoring([value] * 30), 10)
    assert summarise(ranks, [10]) == {"hr@10": 0, "ndcg@10": 0}


def test_sampled_rivals_are_distinct_unchosen_and_fixed():
    history, users, items = torch.tensor([[0, 0], [0, 1]]), torch.tensor([0, 0]), torch.tensor([2, 3])
    ranking = Ranking(SHAPE, history, users, items, items, 25, 0)  # 25 of the 26 that are left
    assert ranking.ranks(scoring([9, 9, 5, 7] + [0] * 26), 25).tolist() == [0, 0]
    half = scoring([9, 9, 5, 7] + [0, 8] * 13)
    ranks = ranking.ranks(half, 25).tolist()
    assert set(ranks) <= {12, 13}
    assert ranking.ranks(half, 25).tolist() == ranks
