"""What the models compute, against plain loops and against the reference ops."""

import math

import pytest
import torch

import fastctr
from fastctr import Field, models
from fastctr.models.blocks import Criterion
from tests.support.probes import kernels_called, peak_bytes

from .lists import sigmoid
from .oracles import Oracle
from .variants import BY_NAME, FIELDS, every_model, every_variant, logits_and_gradients, over


def oracles(variant, model, ids, values, dense, fields=FIELDS):
    state = {key: tensor.tolist() for key, tensor in model.state_dict().items()}
    values = torch.ones(ids.shape) if values is None else values
    dense = torch.ones(len(ids), 0) if dense is None else dense
    samples = zip(ids.tolist(), values.tolist(), dense.tolist(), strict=True)
    return [Oracle(variant.fitted(fields), variant.options, state, *sample) for sample in samples]


def assert_equals(tensor, expected):
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(tensor.cpu(), expected, rtol=1e-10, atol=1e-10)


@every_variant
@pytest.mark.parametrize("with_values", [True, False])
def test_logits_equal_plain_loops(variant, with_values, device):
    model, (ids, values, dense) = variant.scrambled().to(device), variant.inputs(4, device=device)
    inputs = (ids, values if with_values else None, dense)
    expected = [getattr(oracle, variant.model)() for oracle in oracles(variant, model, *inputs)]
    assert len(set(expected)) > 1
    assert_equals(model(*inputs), expected)


@over(["DeepFM", "FFM", "ONN-outer", "WideDeep", "FinalMLP-context"])
@pytest.mark.parametrize("slots", [(1, 1, 1, 1), (2, 2, 2, 2), (2, 2, 1, 3)])
def test_other_layouts_of_slots(variant, slots):
    fields = [Field(f.name, f.size, count) for f, count in zip(FIELDS, slots, strict=True)]
    model = variant.scrambled(fields=fields)
    ids = torch.cat([torch.randint(f.size, (3, f.slots)) for f in fields], dim=1)
    inputs = (ids, torch.randn(ids.shape, dtype=torch.float64), variant.inputs(3)[2])
    assert_equals(
        model(*inputs), [getattr(o, variant.model)() for o in oracles(variant, model, *inputs, fields)]
    )


@every_variant
def test_fused_and_reference_agree(variant, device):
    model, inputs = variant.scrambled().to(device).train(), variant.inputs(9, device=device)
    with kernels_called() as called:
        fused = logits_and_gradients(model, inputs)
    activation = {"norm_relu_dropout", "norm_relu_dropout_backward"}  # tests/models/test_mlp.py says when
    lookup = {"field_lookup", "add_rows_"} if device.type == "cpu" else set()
    ops = variant.ops | ({"gru_cell"} if variant.name == "FiGNN" and device.type == "cpu" else set())
    assert called - activation == ops | {f"{op}_backward" for op in ops} | lookup
    with kernels_called() as called, fastctr.use_reference():
        plain = logits_and_gradients(model, inputs)
    assert not called
    torch.testing.assert_close(fused, plain, rtol=1e-9, atol=1e-9)


@every_model
def test_input_types_and_strides_do_not_matter(variant):
    model, (ids, values, dense) = variant.scrambled(torch.float32), variant.inputs(5, torch.float32)
    other = model(ids.int().T.contiguous().T, values.double(), dense if dense is None else dense.double())
    torch.testing.assert_close(other, model(ids, values, dense), rtol=0, atol=0)


@every_model
def test_a_padded_slot_ignores_its_id(variant):
    model, (ids, values, dense) = variant.scrambled(), variant.inputs(1)
    before = model(ids, values, dense)
    ids[0, 3] = (ids[0, 3] + 1) % FIELDS[1].size
    torch.testing.assert_close(model(ids, values, dense), before)


def test_ids_past_float32_stay_distinct():
    model = models.LR([2, 2**24 + 2])
    model.linear.table.weight.data[-1] = 1
    assert model(torch.tensor([[0, 2**24], [0, 2**24 + 1]], dtype=torch.int32)).tolist() == [0, 1]


def test_hashed_crosses_spread_over_their_buckets():
    model = models.WideDeep([100, 100], embed_dim=1, hidden=(), crosses=[(0, 1)], cross_buckets=1000)
    model(torch.cartesian_prod(torch.arange(100), torch.arange(100))).sum().backward()
    loads = model.crosses.weight.grad
    assert loads.shape == (1000, 1)
    assert loads.std() < 1.5 * 10**0.5  # a random map has a variance of 10


def test_afm_explains_each_named_pair():
    variant = BY_NAME["AFM"]
    model, inputs = variant.scrambled(), variant.inputs(3)
    found = model.train().explain(*inputs[:2])
    assert found.pairs == [(a.name, b.name) for n, a in enumerate(FIELDS) for b in FIELDS[n + 1 :]]
    samples = oracles(variant, model, *inputs)
    assert_equals(torch.stack([found.weights, found.contributions], 1), [o.afm_parts() for o in samples])
    assert_equals(model.eval()(*inputs) - found.contributions.sum(1), [o.lin for o in samples])


@over(["FiGNN", "FiGNN-bare"])
def test_fignn_explains_its_graph_and_fields(variant):
    model, inputs = variant.scrambled(), variant.inputs(3)
    found, parts = model.explain(*inputs[:2]), [o.fignn_parts() for o in oracles(variant, model, *inputs)]
    assert_equals(found.graph, [part[0] for part in parts])
    assert_equals(found.weights, [part[1] for part in parts])


@over(["FinalNet", "FinalNet-single"])
def test_the_blocks_of_finalnet_learn_from_their_mean(variant):
    model, inputs = variant.scrambled(), variant.inputs(3)
    labels, weights = [1.0, 0.0, 1.0], [0.5, 2.0, 0.5]
    criterion = Criterion(*torch.tensor([labels, weights], dtype=torch.float64))

    def log_loss(z, target):
        return math.log1p(math.exp(z)) - target * z

    expected, slope = 0.0, 0.0  # the slope is in the first block's last bias
    for oracle, label, weight in zip(oracles(variant, model, *inputs), labels, weights, strict=True):
        z, parts = oracle.FinalNet(), oracle.final_net_parts()
        pupils = parts if len(parts) == 2 else []
        expected += weight * (log_loss(z, label) + sum(log_loss(part, sigmoid(z)) for part in pupils)) / 3
        slope += weight * ((sigmoid(z) - label) / len(parts) + sigmoid(parts[0]) - sigmoid(z)) / 3
    loss = model.loss_with(criterion, *inputs)
    assert_equals(loss, expected)
    assert_equals(torch.autograd.grad(loss, model.block.head.bias)[0], [slope])


def test_a_mixture_holds_no_result_for_each_expert(device):
    batch, width, experts = 256, 512, 32
    model = models.DCNv2([1], embed_dim=width, cross_layers=1, rank=1, experts=experts, hidden=()).to(device)
    ids = torch.zeros(batch, 1, dtype=torch.int64, device=device)
    assert peak_bytes(lambda: model(ids).sum().backward(), device) < batch * width * experts * 4 / 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FFM", {}),
        ("AFM", {}),
        ("FwFM", {"kernel": "diagonal"}),
        ("DLRM", {"hidden": (2,)}),
        ("PNN", {"product": "kernel", "kernel": "diagonal", "hidden": (2,)}),
        ("ONN", {"hidden": (2,)}),
        ("FiGNN", {"self_attention": False, "gru": False, "steps": 1}),
    ],
)
def test_a_step_holds_no_vector_for_each_pair(name, options, device):
    batch, fields, width = 128, 100, 64
    model = getattr(models, name)([1] * fields, embed_dim=width, **options).to(device)
    ids = torch.zeros(batch, fields, dtype=torch.int64, device=device)
    pair_vectors = batch * fields * (fields - 1) // 2 * width * 4
    assert peak_bytes(lambda: model(ids).sum().backward(), device) < pair_vectors / 2


@every_model
def test_second_order_of_an_empty_batch_is_zero(variant):
    model = variant.scrambled()
    parameters = list(model.parameters())
    first = torch.autograd.grad(model(*variant.inputs(0)).square().sum(), parameters, create_graph=True)
    second = torch.autograd.grad(sum(grad.square().sum() for grad in first), parameters)
    torch.testing.assert_close(second, [torch.zeros_like(p) for p in parameters], rtol=0, atol=0)
