"""Tables that start from those of a model with fewer ids."""

from collections import defaultdict

import pytest
import torch

from fastctr import Field
from fastctr.models._embedding import FieldEmbedding, FieldTable, LinearTerm
from fastctr.models.ctr._crosses import Crosses

from .variants import FIELDS, every_variant

GROWN = (Field("user", 8), Field("genres", 6, slots=3), Field("price", 1), Field("item", 7))


def as_known(ids, fields):
    sizes = torch.tensor([field.size for field in fields for _ in range(field.slots)])
    return torch.where(ids < sizes, ids, 0)


@every_variant
def test_known_ids_keep_their_scores_and_new_ones_score_as_unknown(variant):
    options = {"cross_buckets": 1000} if variant.model == "WideDeep" else {}
    earlier, model = variant.scrambled(**options), variant.scrambled(fields=GROWN, **options)
    state = earlier.state_dict()
    for name, table in model.named_modules():
        if isinstance(table, FieldTable):
            table._grow_from(earlier.get_submodule(name))
            del state[f"{name}.weight"]
    model.load_state_dict(state, strict=False)
    _, values, dense = variant.inputs(200)
    ids = torch.cat([torch.randint(field.size, (200, field.slots)) for field in GROWN], dim=1)
    assert torch.equal(model(ids, values, dense), earlier(as_known(ids, earlier.fields), values, dense))


def crosses(sizes, buckets, members=((0, 1),)):
    table = Crosses(
        [Field(name, size) for name, size in zip("ab", sizes, strict=True)], members, buckets, False
    )
    table.weight.data.normal_()
    return table


def all_ids(table):
    return torch.cartesian_prod(*map(torch.arange, table.sizes))


def test_a_hashed_cross_keeps_its_scores():
    earlier, table = crosses((9, 8), 50), crosses((12, 30), 50)
    table._grow_from(earlier)
    assert torch.equal(table(all_ids(earlier)), earlier(all_ids(earlier)))


@pytest.mark.parametrize("sizes", [(11, 10), (40, 50)])
def test_a_cross_that_outgrows_its_buckets_loses_only_to_collisions(sizes):
    earlier, table, bucket_of = crosses((9, 10), 100), crosses(sizes, 100), crosses(sizes, 100)
    earlier.weight.data[::3] = 0  # tuples that training never met
    bucket_of.weight.data[:, 0] = torch.arange(100)
    table._grow_from(earlier)

    def wishes(ids):
        found = defaultdict(list)
        for bucket, weight in zip(bucket_of(ids), earlier(as_known(ids, earlier.fields)), strict=True):
            found[int(bucket.item())] += [weight.item()] if weight != 0 else []
        return found

    expected = (wishes(all_ids(table)) if sizes == (11, 10) else {}) | wishes(all_ids(earlier))
    assert max(map(len, expected.values())) > 1
    means = [sum(weights) / max(1, len(weights)) for weights in (expected.get(n, []) for n in range(100))]
    torch.testing.assert_close(table.weight[:, 0], torch.tensor(means))


@pytest.mark.parametrize(
    ("earlier", "error", "message"),
    [
        (lambda: FieldEmbedding(GROWN, 3), ValueError, "field 'user' cannot shrink from 8 ids to 5"),
        (lambda: FieldEmbedding(FIELDS[::-1], 3), ValueError, r"must have the fields \['user'"),
        (lambda: FieldEmbedding(FIELDS, 1), ValueError, "must have embed_dim=3, got 1"),
        (lambda: LinearTerm(FIELDS).table, TypeError, "must be a FieldEmbedding, got LinearWeights"),
    ],
)
def test_another_table_is_refused(earlier, error, message):
    with pytest.raises(error, match=message):
        FieldEmbedding(FIELDS, 3)._grow_from(earlier())


def test_other_crosses_are_refused():
    for earlier in (crosses((3, 3), 5), crosses((3, 3), 4, [(1, 0)])):
        with pytest.raises(ValueError, match=r"must have the crosses \[\[0, 1\]\] in 4 buckets"):
            crosses((3, 3), 4)._grow_from(earlier)
