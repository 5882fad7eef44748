"""What every layer promises. A new layer is one more `Spec`."""

import copy
import io
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

from fastctr import nn, reference
from tests.support.accuracy import assert_agree


@dataclass
class Spec:
    build: partial
    inputs: list[tuple[int, ...] | torch.Tensor]  # the shape of floats to draw, or ids
    expected: Callable  # of the layer and its inputs
    shown: str  # in its repr
    state: dict[str, tuple[int, ...]] = field(default_factory=dict)  # saved models rely on these keys


X = (3, 5, 4)
IDS = torch.arange(18).view(3, 6) % 7
PAIRS = [[0, 4, 2], [3, 1, 2]]
SPECS = [
    Spec(partial(nn.BiInteraction), [X], lambda _, x: reference.bi_interaction(x), "BiInteraction()"),
    Spec(partial(nn.PairwiseInner), [X], lambda _, x: reference.pairwise_inner(x), "diagonal=False"),
    Spec(
        partial(nn.PairwiseInner, True), [X], lambda _, x: reference.pairwise_inner(x, True), "diagonal=True"
    ),
    Spec(
        partial(nn.OuterProjection, 4, 6),
        [X],
        lambda layer, x: reference.outer_projection(x, layer.weight),
        "embed_dim=4, out_features=6",
        {"weight": (6, 4, 4)},
    ),
    Spec(
        partial(nn.CINLayer, 2, 5, 6),
        [(3, 2, 4), X],
        lambda layer, hidden, x: reference.cin_layer(hidden, x, layer.weight),
        "in_maps=2, num_fields=5, out_maps=6, bias=False",
        {"weight": (6, 2, 5)},
    ),
    Spec(
        partial(nn.CINLayer, 2, 5, 6, bias=True),
        [(3, 2, 4), X],
        lambda layer, hidden, x: reference.cin_layer(hidden, x, layer.weight, layer.bias),
        "bias=True",
        {"weight": (6, 2, 5), "bias": (6,)},
    ),
    Spec(
        partial(nn.CIN, 5, [6, 7]),
        [X],
        lambda layer, x: reference.cin(x, layer.weights),
        "num_fields=5, layer_sizes=(6, 7), bias=False, activation=None, split_half=False",
        {"weights.0": (6, 5, 5), "weights.1": (7, 6, 5)},
    ),
    Spec(
        partial(nn.CIN, 5, [6, 7], bias=True, activation="relu", split_half=True),
        [X],
        lambda layer, x: reference.cin(x, layer.weights, layer.biases, "relu", True),
        "bias=True, activation='relu', split_half=True",
        {"weights.0": (6, 5, 5), "weights.1": (7, 3, 5), "biases.0": (6,), "biases.1": (7,)},
    ),
    *(
        Spec(
            partial(nn.PairwiseBilinear, 5, 4, **options),
            [X],
            lambda layer, x: reference.pairwise_bilinear(x, layer.weight),
            f"num_fields=5, embed_dim=4, kernel={options.get('kernel', 'full')!r}",
            {"weight": shape},
        )
        for options, shape in [
            ({}, (10, 4, 4)),
            ({"kernel": "diagonal"}, (10, 4)),
            ({"kernel": "scalar"}, (10,)),
        ]
    ),
    Spec(
        partial(nn.FactorizedInner, 5, 6),
        [X],
        lambda layer, x: reference.factorized_inner(x, layer.theta),
        "num_fields=5, out_features=6",
        {"theta": (6, 5)},
    ),
    Spec(
        partial(nn.FieldAwareInner, 7, 6, 4),
        [IDS],
        lambda layer, ids: reference.field_aware_inner(layer.table, ids),
        "num_embeddings=7, num_fields=6, embed_dim=4, sparse=False",
        {"table": (7, 6, 4)},
    ),
    Spec(
        partial(nn.FieldAwareInner, 7, 5, 4, PAIRS, slots=[1, 2, 1, 1, 1]),
        [IDS.int(), (3, 6)],
        lambda layer, ids, values: reference.field_aware_inner(
            layer.table, ids, values, ids.new_tensor(PAIRS), [1, 2, 1, 1, 1]
        ),
        "pairs=[2, 3], sparse=False, slots=(1, 2, 1, 1, 1)",
        {"table": (7, 5, 4), "pairs": (2, 3)},
    ),
    Spec(
        partial(nn.PairwiseAttention, 4, 6),
        [X],
        lambda layer, x: reference.pairwise_attention(x, layer.weight, layer.bias, layer.projection),
        "embed_dim=4, attention_dim=6, dropout=0.0",
        {"weight": (6, 4), "bias": (6,), "projection": (6,)},
    ),
    Spec(
        partial(nn.Cross, 20, 2),
        [(3, 20)],
        lambda layer, x: reference.cross(x, layer.weights, layer.biases),
        "in_features=20, num_layers=2",
        {"weights": (2, 20), "biases": (2, 20)},
    ),
    Spec(
        partial(nn.GraphPropagate, 5, 4),
        [X, (3, 5, 5)],
        lambda layer, h, adjacency: reference.graph_propagate(h, adjacency, layer.w_out, layer.w_in),
        "num_fields=5, embed_dim=4",
        {"w_out": (5, 4, 4), "w_in": (5, 4, 4)},
    ),
    Spec(
        partial(nn.FieldAttention, 4, 2, 3),
        [X],
        lambda layer, x: reference.field_attention(layer.qkv(x).view(3, 5, 3, 2, 3)),
        "num_heads=2, head_dim=3, scale=None",
        {"qkv.weight": (18, 4)},
    ),
    Spec(
        partial(nn.FieldAttention, 4, 2, 3, bias=True, scale=1),
        [X],
        lambda layer, x: reference.field_attention(layer.qkv(x).view(3, 5, 3, 2, 3), 1.0),
        "scale=1",
        {"qkv.weight": (18, 4), "qkv.bias": (18,)},
    ),
    *(
        Spec(
            partial(nn.PairwiseProduct, 5, 4, **options),
            [X],
            lambda layer, x: reference.pairwise_product(x, layer.weight),
            f"num_fields=5, embed_dim=4, kernel={options.get('kernel', 'pair')!r}",
            state,
        )
        for options, state in [
            ({}, {"weight": (10, 4, 4)}),
            ({"kernel": "field"}, {"weight": (4, 4, 4)}),
            ({"kernel": "shared"}, {"weight": (4, 4)}),
            ({"kernel": "identity"}, {}),
        ]
    ),
    Spec(
        partial(nn.TargetAttention, 4, [6], "relu"),
        [(3, 4), X, torch.arange(5) < torch.tensor([[5], [2], [0]])],
        lambda layer, query, keys, mask: (
            layer.head(reference.target_projection(query, keys, layer.weight, layer.bias).relu())
            * keys
            * mask[..., None]
        ).sum(1),
        "embed_dim=4, hidden=(6,), activation='relu', softmax=False",
        {"weight": (6, 16), "bias": (6,), "head.weight": (1, 6), "head.bias": (1,)},
    ),
]
each_layer = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.build.func.__name__)


def trained(spec, device):
    """A float64 layer none of whose parameters is at its starting value, and inputs for it."""
    layer = spec.build(device=device, dtype=torch.float64)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    inputs = [torch.randn(i, dtype=torch.float64) if isinstance(i, tuple) else i for i in spec.inputs]
    return layer, [tensor.to(device) for tensor in inputs]


def test_every_layer_has_a_spec():
    assert {spec.build.func.__name__ for spec in SPECS} == set(nn.__all__)


@each_layer
def test_layer_is_its_op_and_trains_every_parameter(device, spec):
    layer, inputs = trained(spec, device)
    leaves = [*(t.requires_grad_() for t in inputs if t.is_floating_point()), *layer.parameters()]
    found, expected = layer(*inputs), spec.expected(layer, *inputs)
    assert_agree(*([t, *torch.autograd.grad(t.square().sum(), leaves)] for t in (found, expected)))
    assert getattr(layer, "out_features", found.shape[1]) == found.shape[1]


@each_layer
def test_state_dict_and_repr(spec):
    layer = spec.build()
    assert {name: tensor.shape for name, tensor in layer.state_dict().items()} == spec.state
    assert spec.shown in repr(layer)


def _saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        pytest.param(copy.deepcopy, id="deepcopy"),
        pytest.param(lambda layer: pickle.loads(pickle.dumps(layer)), id="pickle"),
        pytest.param(partial(_saved_and_loaded, weights_only=False), id="torch.save"),
        pytest.param(torch.fx.symbolic_trace, id="fx"),
        pytest.param(partial(torch.compile, fullgraph=True, backend="eager"), id="compile"),
    ],
)
@each_layer
def test_a_duplicate_gives_the_same_result(device, spec, duplicate):
    torch.compiler.reset()
    layer, inputs = trained(spec, device)
    expected = layer(*inputs)
    assert torch.equal(duplicate(layer)(*inputs), expected)


@each_layer
def test_built_on_meta_and_then_loaded(device, spec):
    layer, inputs = trained(spec, device)
    empty = spec.build(device="meta", dtype=torch.float64)
    assert all(parameter.is_meta for parameter in empty.parameters())
    assert empty(*(tensor.to("meta") for tensor in inputs)).shape == layer(*inputs).shape
    empty.to_empty(device=device).load_state_dict(_saved_and_loaded(layer.state_dict()))
    assert torch.equal(empty(*inputs), layer(*inputs))


@each_layer
def test_reset_parameters_gives_the_state_of_a_new_layer(spec):
    layer = spec.build(device="meta", dtype=torch.float64).to_empty(device="cpu")
    for tensor in layer.state_dict().values():
        tensor.fill_(-7)
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(
        layer.state_dict(), spec.build(dtype=torch.float64).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "build",
    [
        partial(nn.OuterProjection, 16, 40),
        partial(nn.CINLayer, 9, 12, 40, True),
        partial(nn.CIN, 12, [40, 20], True),
        partial(nn.FactorizedInner, 39, 40),
    ],
)
def test_weights_start_as_xavier_and_biases_at_zero(build):
    for name, parameter in build().state_dict().items():
        bound = 0 if "bias" in name else math.sqrt(6 / (len(parameter) + parameter[0].numel()))
        assert [float(end) for end in parameter.aminmax()] == pytest.approx([-bound, bound], rel=0.01)


@pytest.mark.parametrize(
    ("build", "fans"),
    [
        (partial(nn.PairwiseBilinear, 9, 8), {"weight": 8 + 8}),
        (partial(nn.PairwiseBilinear, 39, 8, "diagonal"), {"weight": 1 + 1}),
        (partial(nn.PairwiseAttention, 4, 2000), {"weight": 4 + 2000, "projection": 2000 + 1}),
        (partial(nn.Cross, 624, 4), {"weights": 624 + 1}),
        (partial(nn.FieldAttention, 16, 2, 8), {"qkv.weight": 16 + 48}),
        (partial(nn.PairwiseProduct, 9, 16), {"weight": 16 + 16}),
        (partial(nn.GraphPropagate, 9, 16), {"w_out": 16 + 16, "w_in": 16 + 16}),
    ],
)
def test_a_stack_of_maps_starts_with_the_fans_of_one(build, fans):
    for name, parameter in build().state_dict().items():
        bound = math.sqrt(6 / fans[name]) if name in fans else 0
        assert [float(end) for end in parameter.aminmax()] == pytest.approx([-bound, bound], rel=0.01)


def test_the_field_aware_table_starts_as_in_the_ffm_paper():
    table = nn.FieldAwareInner(100, 9, 4).table.detach()
    assert [float(end) for end in table.aminmax()] == pytest.approx([0, 4**-0.5], abs=0.005)


def test_field_aware_inner_passes_sparse_on(device):
    layer = nn.FieldAwareInner(7, 6, 4, sparse=True, device=device)
    layer(IDS.to(device)).sum().backward()
    assert layer.table.grad.is_sparse


@pytest.mark.parametrize("trace", [lambda layer: layer, torch.fx.symbolic_trace], ids=["eager", "fx"])
def test_attention_dropout_acts_on_the_weights_and_only_in_training(device, trace):
    """With two fields the one weight is 1, so a sample's result is dropped whole or scaled."""

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.PairwiseAttention(4, 6, dropout=0.25, device=device, dtype=torch.float64)

        def forward(self, x):
            return self.layer(x, return_weights=True)

    x = torch.randn(2000, 2, 4, dtype=torch.float64, device=device)
    pooled, weights = trace(Model())(x)
    kept = pooled.any(1)
    assert float(kept.double().mean()) == pytest.approx(0.75, abs=0.04)
    assert_agree([pooled[kept], weights], [x[kept].prod(1) / 0.75, x.new_ones(2000, 1)])
    assert_agree([trace(Model().eval())(x)[0]], [x.prod(1)])


def test_attention_with_dropout_names_a_wrong_rank():
    with pytest.raises(ValueError, match=r"x must be \[B, F, D\], got \[3, 4\]"):
        nn.PairwiseAttention(4, 6, dropout=0.5)(torch.zeros(3, 4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(nn.OuterProjection, 0, 3), "embed_dim must be at least 1, got 0"),
        (partial(nn.CINLayer, 2, 3, -1), "out_maps must be at least 1, got -1"),
        (partial(nn.CIN, 0, [4]), "num_fields must be at least 1, got 0"),
        (partial(nn.CIN, 3, []), "layer_sizes must be one or more positive sizes"),
        (partial(nn.CIN, 3, [4, 0]), "layer_sizes must be one or more positive sizes"),
        (partial(nn.CIN, 3, [5, 4], split_half=True), "must be even"),
        (partial(nn.CIN, 3, [4], activation="tanh"), "got 'tanh'"),
        (partial(nn.PairwiseBilinear, 3, 4, "mat"), "got 'mat'"),
        (partial(nn.FactorizedInner, 3, 0), "out_features must be at least 1, got 0"),
        (partial(nn.FieldAwareInner, 0, 3, 4), "num_embeddings must be at least 1, got 0"),
        (partial(nn.FieldAwareInner, 7, 4, 4, PAIRS), r"pairs must be in \[0, 4\), got 4"),
        (partial(nn.FieldAwareInner, 7, 4, 4, [[0, 1]] * 3), r"pairs must be \[2, P\] of integers"),
        (partial(nn.PairwiseAttention, 4, 6, 1.5), "dropout must be from 0 to 1, got 1.5"),
        (partial(nn.Cross, 4, 0), "num_layers must be at least 1, got 0"),
        (partial(nn.FieldAttention, 4, 0, 4), "num_heads must be at least 1, got 0"),
        (partial(nn.PairwiseProduct, 5, 4, "all"), 'kernel must be "pair", "field", "shared" or "identity"'),
        (partial(nn.GraphPropagate, 0, 4), "num_fields must be at least 1, got 0"),
    ],
)
def test_bad_sizes(build, message):
    with pytest.raises(ValueError, match=f"{build.func.__name__}: .*{message}"):
        build()
