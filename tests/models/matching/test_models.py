"""What every matching model promises."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import fastctr
from fastctr.models.matching import Interactions

from . import oracles
from .variants import ITEMS, MODELS, SMALL, USERS, Variant, each_model, each_variant, random_lists


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def samples(batch):
    """(user, item, negatives, previous) for each row."""
    lists, absent = as_lists(batch), [None] * len(batch["users"])
    return zip(
        *(lists.get(name, absent) for name in ("users", "items", "negatives", "previous")), strict=True
    )


def gradients(model, value):
    return torch.autograd.grad(value.square().sum(), list(model.parameters()))


@each_variant
def test_scores_follow_the_paper(variant):
    model, batch = variant.drawn().double().eval(), variant.batch()
    oracle, w = oracles.SCORES[variant.name], as_lists(model.state_dict())
    expected = torch.tensor(
        [
            [oracle(w, user, item, previous=previous, **variant.options) for item in items]
            for user, _, items, previous in samples(batch)
        ],
        dtype=torch.float64,
    )
    assert expected.std(1).mean() > 1e-3
    items = batch.pop("negatives")
    assert_close(model(**batch | {"items": items}), expected)
    assert_close(model(*(batch | {"items": items[:, 1].int()}).values()), expected[:, 1])


@each_variant
@pytest.mark.parametrize("l2", [0.0, 0.3])
def test_the_loss_follows_the_paper(variant, l2):
    training = not variant.options.get("batch_norm")
    model, batch = variant.drawn().double().train(training), variant.batch(12)
    w = as_lists(model.state_dict())
    each = [
        oracles.loss(variant.name, w, *row, l2, training=training, **variant.options)
        for row in samples(batch)
    ]
    assert model.loss(*batch.values(), l2=l2).item() == pytest.approx(sum(each) / len(each), rel=1e-8)
    one = batch["negatives"][:, :1]
    assert model.loss(**batch | {"negatives": one[:, 0]}) == model.loss(**batch | {"negatives": one})


@each_variant
def test_fused_agrees_with_the_reference_and_every_parameter_learns(variant):
    model, batch = variant.drawn().double(), variant.batch(40)
    loss = model.loss(**batch)
    found = gradients(model, loss)
    with fastctr.use_reference():
        expected = model.loss(**batch)
        assert_close((loss, found), (expected, gradients(model, expected)))
    for (name, _), gradient in zip(model.named_parameters(), found, strict=True):
        assert gradient.abs().max() > 1e-9, name


@each_model
def test_sparse_gradients(variant):
    dense, sparse, batch = variant.drawn(), variant.build(sparse=True), variant.batch()
    sparse.load_state_dict(dense.state_dict())
    found = gradients(sparse, sparse.loss(**batch, l2=0.1))
    tables = set(sparse.embedding_parameters())
    assert len(tables) >= 2
    assert [g.is_sparse for g in found] == [p in tables for p in sparse.parameters()]
    assert_close([g.to_dense() for g in found], gradients(dense, dense.loss(**batch, l2=0.1)))


@each_variant
def test_batches_of_one_and_none(variant):
    model = variant.drawn()
    for training in (True, False):
        for size in (1, 0):
            assert model.train(training)(**variant.pairs(size)).shape == (size,)
        assert model.loss(**variant.batch(1, 1)).isfinite()
    pairs = variant.pairs()
    assert_close(model(**{name: ids[2:3] for name, ids in pairs.items()}), model(**pairs)[2:3])


@pytest.mark.parametrize("name", ["MLP", "NeuMF", "NNCF", "ONCF", "ConvNCF"])
def test_dropout_acts_in_training_alone(name):
    variant = Variant(name)
    model, plain, pairs = variant.drawn(dropout=0.5), variant.build(), variant.pairs(20)
    plain.load_state_dict(model.state_dict())
    assert not torch.equal(model(**pairs), model(**pairs))
    assert torch.equal(model.eval()(**pairs), plain.eval()(**pairs))


@each_variant
def test_training_under_autocast(variant):
    model = variant.drawn()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.loss(**variant.batch())
    assert loss.dtype == torch.float32
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients(model, loss))


@each_model
def test_autocast_stays_close(variant):
    model, pairs = variant.drawn().eval(), variant.pairs(30)
    expected = model(**pairs)
    with torch.autocast("cpu", torch.bfloat16):
        scores = model(**pairs)
    assert (scores - expected).norm() < 4 * torch.finfo(torch.bfloat16).eps * expected.norm()


@each_model
def test_fullgraph_compile(variant):
    torch.compiler.reset()
    shallow = {"hidden": (8,)} if "hidden" in SMALL[variant.name] else {}  # tracing costs by the layer
    model, pairs, batch = variant.drawn(**shallow), variant.pairs(), variant.batch()

    def both(pairs, batch):
        return model(**pairs) + model.loss(**batch, l2=0.1)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    found, expected = compiled(pairs, batch), both(pairs, batch)
    assert_close((found, gradients(model, found)), (expected, gradients(model, expected)))
    pairs["items"][3] = ITEMS
    with pytest.raises(IndexError, match=f"'items'.*got {ITEMS}"):
        compiled(pairs, batch)


@each_variant
def test_copies_score_alike(variant):
    model, loaded, pairs = variant.drawn().eval(), variant.build().eval(), variant.pairs()
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(**pairs), model(**pairs))


@each_model
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_the_meta_device_loads(variant, assign):
    model, pairs, lists = variant.drawn(), variant.pairs(), random_lists(USERS, ITEMS)
    with torch.device("meta"):
        loaded = variant.build(neighbours=lists)
    (loaded if assign else loaded.to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    assert torch.equal(loaded(**pairs), model(**pairs))


@each_model
def test_a_bad_argument_is_named(variant):
    model = variant.build()
    for call, arguments in ((model, variant.pairs()), (model.loss, variant.batch())):
        for name, ids in arguments.items():
            size = USERS if name == "users" else ITEMS
            mistakes = [
                (torch.full_like(ids, size), IndexError, rf"'{name}' must be in \[0, {size}\), got {size}"),
                (
                    torch.full_like(ids, -1),
                    IndexError,
                    rf"'{name}'.*got -1 at \[0{', 0' * (ids.dim() - 1)}\]",
                ),
                (ids.float(), ValueError, f"{name} must be int32 or int64, got torch.float32"),
                (ids.tolist(), TypeError, f"{name} must be .*got list"),
                (ids[:, None, None], ValueError, rf"{name} must be \[B\].*got \[7, 1, 1"),
                (ids.to("meta"), ValueError, f"{name} must be on cpu"),
            ]
            if name != "users":
                mistakes.append((ids[:1], ValueError, rf"{name} must be .* with B = 7, got \[1"))
            for wrong, error, message in mistakes:
                with pytest.raises(error, match=message):
                    call(**arguments | {name: wrong})
    with pytest.raises(ValueError, match="negatives must have at least one column"):
        model.loss(**variant.batch(negatives=0))
    with pytest.raises(ValueError, match="l2 must be at least 0"):
        model.loss(**variant.batch(), l2=-1)


@pytest.mark.parametrize("variant", [*MODELS, Variant("GMF", {"objective": "bpr"})], ids=str)
def test_it_learns_a_planted_interaction(variant):
    """Users like the items of their own parity. All items are as popular, so no sum of biases beats 0.5."""
    size = 16
    users, items = torch.cartesian_prod(torch.arange(size), torch.arange(size)).T
    liked = (users + items) % 2 == 0
    held_out = items // 2 == users // 2
    train = liked & ~held_out
    seen = Interactions(size, size, users[train], items[train])
    model = variant.build(size, size, seen.neighbours(6))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def context(users):
        """An item of either parity, which says nothing of what comes next."""
        return {"previous": torch.randint(size, users.shape)} if variant.name == "TransRec" else {}

    def held_out_auc():
        everyone = torch.arange(size)
        scores = model.eval()(everyone, items.view(size, size), **context(everyone)).flatten()
        return (scores[liked & held_out][:, None] > scores[~liked].view(size, -1)).float().mean()

    known = Interactions(size, size, users[liked], items[liked])
    for step in range(1, 81):
        negatives = known.sample_negatives(users[train], model.num_negatives)
        optimizer.zero_grad()
        model.train().loss(users[train], items[train], negatives, **context(users[train])).backward()
        optimizer.step()
        if hasattr(model, "project_"):
            model.project_()
        if step % 10 == 0 and (auc := held_out_auc()) > 0.9:
            break
    assert auc > 0.9


def layers(count, batch_norm=False):
    norm = ["norm.weight", "norm.bias", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"]
    keys = ["linear.weight", *(norm if batch_norm else ["linear.bias"])]
    return " ".join(f"mlp.layers.{n}.{key}" for n in range(count) for key in keys)


NEIGHBOURS = " ".join(
    f"{side}_neighbours.{key}"
    for side in ("user", "item")
    for key in ("lists", "embedding.weight", "conv.weight", "conv.bias")
)
KEYS = {
    "GMF": "head.weight head.bias",
    "GMF-objective=bpr": "head.weight",
    "MLP": f"{layers(2)} head.weight head.bias",
    "MLP-batch_norm=True": f"{layers(2, True)} head.weight head.bias",
    "NeuMF": f"mlp_user_embedding.weight mlp_item_embedding.weight {layers(2)} head.weight head.bias",
    "NeuMF-share_embeddings=True": f"{layers(2)} head.weight head.bias",
    "NNCF": f"{NEIGHBOURS} {layers(2)} head.weight head.bias",
    "NNCF-hide_target=False-objective=bpr": f"{NEIGHBOURS} {layers(2)} head.weight",
    "ONCF": f"outer.weight outer.bias {layers(1)} head.weight",
    "ONCF-batch_norm=True": "outer.weight norm.weight norm.bias norm.running_mean norm.running_var "
    f"norm.num_batches_tracked {layers(1, True)} head.weight",
    "ConvNCF": " ".join(f"convs.{n}.weight convs.{n}.bias" for n in range(3)) + " head.weight",
    "TransRec": "item_bias.weight translation",
    "LRML": "keys memory",
}


@each_variant
def test_state_dict_keys_stay_as_saved_models_have_them(variant):
    expected = KEYS.get(str(variant), KEYS[variant.name]).split()
    assert set(variant.build().state_dict()) == {"user_embedding.weight", "item_embedding.weight", *expected}
