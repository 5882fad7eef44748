"""What single matching models add."""

import copy

import pytest
import torch
from torch.testing import assert_close

from fastctr import models
from tests.support.probes import kernels_called

from .variants import ITEMS, USERS, Variant, each_model, random_lists

EMPTY_LISTS = torch.full((USERS, 20), -1), torch.full((ITEMS, 20), -1)


@pytest.mark.parametrize(
    ("name", "negatives", "shapes"),
    [
        ("GMF", 4, {"head.weight": (1, 8)}),
        ("MLP", 4, {"mlp.layers.0.linear.weight": (32, 64), "head.weight": (1, 8)}),
        ("NeuMF", 4, {"mlp.layers.0.linear.weight": (32, 64), "head.weight": (1, 16)}),
        ("NNCF", 4, {"mlp.layers.0.linear.weight": (128, 64 + 2 * 128 * 3), "head.weight": (1, 16)}),
        ("ONCF", 1, {"outer.weight": (2048, 64, 64), "head.weight": (1, 512)}),
        ("ConvNCF", 1, {"convs.5.weight": (32, 32, 2, 2)}),
        ("TransRec", 1, {"translation": (10,)}),
        ("LRML", 1, {"memory": (20, 10)}),
    ],
)
def test_the_defaults_are_the_papers(name, negatives, shapes):
    model = getattr(models, name)(USERS, ITEMS, *([EMPTY_LISTS] if name == "NNCF" else []))
    assert {key: model.state_dict()[key].shape for key in shapes} == shapes
    assert model.num_negatives == negatives
    assert model.loss(**Variant(name).batch(2, 1)).isfinite()


@pytest.mark.parametrize(("objective", "batch_norm", "alpha"), [("bce", False, 0.5), ("bpr", True, 0.2)])
def test_pretrained_neumf_mixes_its_two_models(objective, batch_norm, alpha):
    gmf, mlp = Variant("GMF").drawn(objective=objective), Variant("MLP").drawn(batch_norm=batch_norm).eval()
    model, pairs = (
        Variant("NeuMF").build(mlp_embed_dim=4, batch_norm=batch_norm).eval(),
        Variant("GMF").pairs(),
    )
    model.init_from(gmf, mlp, alpha=alpha)
    assert_close(model(**pairs), alpha * gmf(**pairs) + (1 - alpha) * mlp(**pairs))


def test_neumf_refuses_models_that_do_not_fit():
    gmf, mlp, model = Variant("GMF").drawn(), Variant("MLP").drawn(), Variant("NeuMF").build()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"mlp_user_embedding.weight is \[6, 32\] here, but \[6, 4\]"):
        model.init_from(gmf, mlp)
    with pytest.raises(TypeError, match="got MLP and GMF"):
        model.init_from(mlp, gmf)
    with pytest.raises(ValueError, match="alpha must be"):
        model.init_from(gmf, mlp, alpha=2)
    with pytest.raises(ValueError, match="share_embeddings"):
        Variant("NeuMF").build(share_embeddings=True).init_from(gmf, mlp)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_nncf_does_not_see_its_target_in_training():
    lists = torch.tensor([[-1, 2, 5, 2]] * USERS), torch.full((ITEMS, 4), 1)
    model = Variant("NNCF").drawn(neighbours=lists, hidden=())
    for training in (True, False):
        model.zero_grad()
        model.train(training)(torch.tensor([1]), torch.tensor([2])).backward()
        assert model.user_neighbours.embedding.weight.grad[2].any() != training
        assert model.item_neighbours.embedding.weight.grad.any() != training


def test_oncf_runs_the_fused_op():
    variant = Variant("ONCF")
    with kernels_called() as names:
        variant.build().loss(**variant.batch()).backward()
    assert {"cin_layer", "cin_layer_backward"} <= names


def test_a_cold_user_has_the_global_translation_alone():
    variant = Variant("TransRec")
    model, batch, pairs = variant.build(), variant.batch(), variant.pairs()
    model.loss(**batch | {"users": torch.zeros(7, dtype=torch.int64)}, l2=0.1).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    untrained, trained, cold = (
        {"users": users} for users in (torch.full((7,), 3), torch.full((7,), 0), None)
    )
    assert torch.equal(model(**pairs | cold), model(**pairs | untrained))
    assert not torch.equal(model(**pairs | cold), model(**pairs | trained))
    assert_close(model.loss(**batch | cold, l2=0.1), model.loss(**batch | untrained, l2=0.1))
    previous = pairs["previous"]
    assert_close(model.recommend(**cold, previous=previous), model.recommend(**untrained, previous=previous))


def test_transrec_has_a_gradient_at_distance_zero():
    model, ids = Variant("TransRec").build(), torch.tensor([1])
    model.translation.data.zero_()
    model(ids, ids, ids).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "bounded"),
    [("TransRec", ["item_embedding.weight"]), ("LRML", ["user_embedding.weight", "item_embedding.weight"])],
)
def test_projection_shortens_the_long_vectors_alone(name, bounded):
    model = Variant(name).drawn()
    model.item_embedding.weight.data[0] = 0
    expected = copy.deepcopy(model.state_dict())
    for key in bounded:
        assert expected[key].norm(dim=1).min() < 1 < expected[key].norm(dim=1).max()
        for row in expected[key]:
            row /= max(1, row.norm())
    model.project_()
    assert_close(model.state_dict(), expected)


@each_model
def test_bad_sizes(variant):
    for name in ("num_users", "num_items", "embed_dim"):
        with pytest.raises(
            ValueError, match=f"{variant.name}: {name} must be an integer of at least 1, got 0"
        ):
            variant.build(neighbours=EMPTY_LISTS, **{name: 0})


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("GMF", {"objective": "hinge"}, ValueError, "objective must be one of"),
        ("MLP", {"hidden": (4, 0)}, ValueError, "hidden must be"),
        ("NeuMF", {"share_embeddings": True, "mlp_embed_dim": 5}, ValueError, "share_embeddings needs"),
        ("NNCF", {"neighbours": "direct"}, TypeError, "neighbours must be two tensors"),
        (
            "NNCF",
            {"neighbours": EMPTY_LISTS[::-1]},
            ValueError,
            r"neighbours\[0\] must be \[B,L\] with B = 6",
        ),
        (
            "NNCF",
            {"neighbours": (EMPTY_LISTS[0], EMPTY_LISTS[1] + 7)},
            IndexError,
            r"\[1\] must be from -1 to 5",
        ),
        ("NNCF", {"neighbours": random_lists(USERS, ITEMS), "pool_size": 4}, ValueError, "6 or more, got 5"),
        ("ONCF", {"hidden": ()}, ValueError, "hidden must have at least one"),
        ("ConvNCF", {"embed_dim": 12}, ValueError, "power of two"),
        ("TransRec", {"distance": "cosine"}, ValueError, "distance must be one of"),
        ("LRML", {"margin": -1}, ValueError, "margin must be"),
    ],
)
def test_bad_options(name, options, error, message):
    with pytest.raises(error, match=message):
        Variant(name).build(**options)
