"""Gradients, learning, sparse tables and starts from other weights."""

import pytest
import torch
from torch.nn import functional

from fastctr import Field, models
from tests.support.probes import peak_bytes

from .variants import BY_NAME, FIELDS, every_model, every_variant, logits_and_gradients, over, weighted_sum

WITH_EVERY_TABLE = ["DeepFM", "FFM", "WideDeep", "ONN-both", "ONN-subnetwork"]


@every_variant
def test_every_parameter_gets_a_gradient(variant):
    model = variant.scrambled().train()
    _, gradients = logits_and_gradients(model, variant.inputs(64))
    for (name, _), gradient in zip(model.named_parameters(), gradients, strict=True):
        assert gradient.isfinite().all(), name
        assert gradient.abs().max() > 1e-8, name


@pytest.mark.parametrize(
    ("name", "key", "used"),
    [
        ("FFM", "inner.weight", [[0, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, 1], [1, 1, 1, 0]]),
        ("ONN-both", "products.inner.weight", [[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0]]),
        (
            "ONN-both",
            "products.outer.embedding.weight",
            [[0, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0]],
        ),
    ],
)
def test_only_the_documented_places_of_a_field_aware_table_are_unused(name, key, used):
    model = BY_NAME[name].scrambled()
    model(*BY_NAME[name].inputs(200)).sum().backward()
    expected = torch.tensor(used).bool().repeat_interleave(torch.tensor([f.size for f in FIELDS]), dim=0)
    assert torch.equal(
        model.get_parameter(key).grad.view(16, 4, 3) != 0, expected[:, :, None].expand(-1, -1, 3)
    )


def fit_parity(variant):
    """The loss on labels that are the parity of user + item. No field says anything of them alone."""
    grid = torch.cartesian_prod(torch.arange(4), torch.arange(4), torch.arange(6))
    ids = torch.stack([grid[:, 0], grid[:, 1], grid[:, 1], grid[:, 1], 0 * grid[:, 0], grid[:, 2]], dim=1)
    labels = ((ids[:, 0] + ids[:, 5]) % 2).float()
    labels = labels[:, None].expand(-1, *variant.labels) if variant.labels else labels
    options = {"num_dense": 0, "dropout": 0.0} if "hidden" in variant.options else {}
    if (
        variant.model in ("DeepFM", "NFM", "DCN", "DCNv2", "XDeepFM", "ONN", "FiBiNET")
        or variant.name == "WideDeep"
    ):
        options["hidden"] = ()  # so that the interaction has to do the learning
    if variant.name == "WideDeep":
        options["cross_buckets"] = 30
    model = variant.build(**options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(300):
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(model.train()(ids), labels).backward()
        optimizer.step()
        loss = functional.binary_cross_entropy_with_logits(model.eval()(ids), labels).item()
        if loss < 0.2:
            break
    return loss


@every_variant
def test_all_but_lr_learn_a_planted_interaction(variant):
    loss = fit_parity(variant)
    assert loss > 0.69 if variant.model == "LR" else loss < 0.2


@every_variant
@pytest.mark.parametrize("batch", [0, 1])
def test_the_smallest_batches_train(variant, batch):
    model = variant.build()
    statistics = {key: buffer.clone() for key, buffer in model.named_buffers()}
    logits, gradients = logits_and_gradients(model, variant.inputs(batch, torch.float32))
    assert logits.shape == (batch, *variant.labels)
    assert all(t.isfinite().all() for t in (logits, *gradients))
    torch.testing.assert_close(dict(model.named_buffers()), statistics, rtol=0, atol=0)


def test_batch_norm_uses_the_batch_unless_it_is_one_sample():
    variant = BY_NAME["DNN"]
    model, inputs = variant.scrambled(dropout=0.0), variant.inputs(2)
    in_eval = model(*inputs)
    torch.testing.assert_close(model.train()(*(t[:1] for t in inputs)), in_eval[:1])
    assert not torch.allclose(model(*inputs), in_eval)


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "dropout") for name, variant in BY_NAME.items() if "dropout" in variant.options]
    + [("AFM", "dropout"), ("AFM", "attention_dropout"), ("NFM", "interaction_dropout")],
)
def test_dropout_acts_in_training_only(name, option):
    variant = BY_NAME[name]
    others = {"AFM": ["attention_dropout"], "NFM": ["interaction_dropout"]}.get(variant.model, [])
    none, inputs = dict.fromkeys(["dropout", *others], 0.0), variant.inputs(16)
    model, without = variant.scrambled(**none | {option: 0.5}), variant.scrambled(**none).train()
    assert torch.equal(model(*inputs), model(*inputs))
    assert torch.equal(without(*inputs), without(*inputs))
    assert not torch.equal(model.train()(*inputs), model(*inputs))


@every_variant
def test_sparse_gradients_equal_dense_ones(variant, device):
    model, sparse = variant.scrambled().to(device), variant.scrambled(sparse=True).to(device)
    sparse.load_state_dict(model.state_dict())
    inputs = variant.inputs(5, device=device)
    logits, gradients = logits_and_gradients(sparse, inputs)
    assert [p for p, g in zip(sparse.parameters(), gradients, strict=True) if g.is_sparse] == list(
        sparse.embedding_parameters()
    )
    torch.testing.assert_close(
        (logits, [g.to_dense() for g in gradients]), logits_and_gradients(model, inputs)
    )


@over([*WITH_EVERY_TABLE, "FinalMLP-context"])
def test_a_sparse_step_allocates_nothing_of_the_tables_size(variant):
    rows = 200_000
    model = variant.build([Field("user", rows), *FIELDS[1:]], sparse=True)
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1), variant.inputs(4, torch.float32)

    def step():
        with torch.autocast("cpu"):
            logits = model(*inputs)
        logits.sum().backward()
        optimizer.step()

    assert peak_bytes(step, torch.device("cpu")) < rows


@pytest.mark.parametrize("sparse", [False, True])
def test_distributed_data_parallel_takes_every_variant(process_group, sparse):
    for variant in BY_NAME.values():
        model, inputs = variant.scrambled(sparse=sparse), variant.inputs(4)
        expected = [g.to_dense() for g in logits_and_gradients(model, inputs)[1]]
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # an unused parameter would stop the second step
            model.zero_grad()
            weighted_sum(wrapped(*inputs)).backward()
        torch.testing.assert_close([p.grad.to_dense() for p in model.parameters()], expected)


@over([name for name in BY_NAME if name != "LR"])
def test_init_std_sets_every_table_of_vectors(variant):
    model = variant.build([Field("user", 2000), *FIELDS[1:3], Field("item", 2000)], init_std=1e-4)
    for table in model.embedding_parameters():
        assert table.std().item() == pytest.approx(0 if table.shape[1] == 1 else 1e-4, rel=0.1)


@every_variant
def test_init_from_fm(variant):
    fm, model = BY_NAME["FM"].scrambled(fields=variant.fitted()), variant.scrambled()
    expected = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for key, tensor in expected.items():
        if key.startswith("linear."):
            tensor.copy_(fm.state_dict()[key])
        elif key.endswith(("embedding.weight", "inner.weight")):
            tensor.view(len(tensor), -1, 3).copy_(fm.embedding.weight.detach()[:, None])
    model.init_from_fm(fm)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@over(["FFM", "FwFM", "FwFM-diagonal", "FwFM-full"])
def test_a_wider_fm_starts_as_the_fm_itself(variant):
    fm, model, inputs = BY_NAME["FM"].scrambled(), variant.build().double(), variant.inputs(5)
    model.init_from_fm(fm)
    torch.testing.assert_close(model(*inputs), fm(*inputs))


@over(WITH_EVERY_TABLE)
@pytest.mark.parametrize("field", ["genres", 1])
def test_init_from_vectors_sets_one_field(variant, field):
    model, vectors = variant.scrambled(torch.float32), torch.randn(4, 3)
    expected = [table.detach().clone() for table in model.embedding_parameters()]
    for table in expected:
        if table.shape[1] > 1:
            table.view(16, -1, 3)[5:9] = vectors[:, None]
    model.init_from_vectors(field, vectors.double().numpy())
    torch.testing.assert_close(list(model.embedding_parameters()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fields", [[1], [Field("tags", 3, slots=2)], [Field("tags", 1, slots=3), 2]])
@every_model
def test_the_smallest_lists_of_fields(variant, fields):
    options = {"num_dense": 0} if "num_dense" in variant.options else {}
    if variant.model == "DIN":
        fields = [*fields, Field("item", 1), Field("history", 1, sequence_of="item")]
    if variant.model == "WideDeep":
        options["crosses"] = [(0, 1)][: len(fields) - 1]
    if len(fields) == 1 and variant.model in (
        "FFM",
        "PNN",
        "NFM",
        "AFM",
        "ONN",
        "FiGNN",
        "DLRM",
        "FwFM",
        "FiBiNET",
    ):
        with pytest.raises(ValueError, match="fields must number at least 2"):
            variant.build(fields, **options)
        return
    model = variant.build(fields, **options)
    ids = torch.zeros(2, sum(field.slots for field in model.fields), dtype=torch.int32)
    logits, gradients = logits_and_gradients(model, [ids])
    assert logits.shape == (2, *variant.labels)
    assert all(t.isfinite().all() for t in (logits, *gradients))


@every_model
def test_the_defaults_start_near_even_odds(variant):
    fields = [*[7] * 8, Field("item", 7), Field("history", 7, sequence_of="item")]
    model = getattr(models, variant.model)(fields).eval()
    assert model(torch.randint(7, (8, 10))).view(8, -1)[:, 0].abs().max() < 1
