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
    inputs: list[tuple[int, ...]]
    expected: Callable  # of the layer and its inputs
    shown: str  # in its repr
    state: dict[str, tuple[int, ...]] = field(default_factory=dict)  # saved models rely on these keys


X = (3, 5, 4)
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
]
each_layer = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.build.func.__name__)


def trained(spec, device):
    """A float64 layer none of whose parameters is at its starting value, and inputs for it."""
    layer = spec.build(device=device, dtype=torch.float64)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer, [torch.randn(shape, dtype=torch.float64, device=device) for shape in spec.inputs]


def test_every_layer_has_a_spec():
    assert {spec.build.func.__name__ for spec in SPECS} == set(nn.__all__)


@each_layer
def test_layer_is_its_op_and_trains_every_parameter(device, spec):
    layer, inputs = trained(spec, device)
    leaves = [*(tensor.requires_grad_() for tensor in inputs), *layer.parameters()]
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
    layer, _ = trained(spec, "cpu")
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
    ],
)
def test_weights_start_as_xavier_and_biases_at_zero(build):
    for name, parameter in build().state_dict().items():
        bound = 0 if "bias" in name else math.sqrt(6 / (len(parameter) + parameter[0].numel()))
        assert [float(end) for end in parameter.aminmax()] == pytest.approx([-bound, bound], rel=0.01)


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
    ],
)
def test_bad_sizes(build, message):
    with pytest.raises(ValueError, match=f"{build.func.__name__}: .*{message}"):
        build()
