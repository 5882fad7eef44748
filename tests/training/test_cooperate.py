"""PCRec's merge, against plain loops, and on every kind of module."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import fastctr
from fastctr.training import cooperate
from fastctr.training._pcrec import merge as _cooperate

METHODS = [{}, {"criterion": "l1"}, {"method": "parameter"}]


def entropy(values, bins=10):
    low, high = min(values), max(values)
    if low == high:
        return 0.0
    edges = [low + (high - low) * n / bins for n in range(1, bins)]
    counts = [0] * bins
    for value in values:
        counts[sum(value >= edge for edge in edges)] += 1
    return -sum(count / len(values) * math.log(count / len(values)) for count in counts if count)


def coefficient(own, other, criterion="entropy", alpha=30.0, bins=10):
    own, other = own.flatten().tolist(), other.flatten().tolist()
    if criterion == "entropy":
        h_own, h_other = entropy(own, bins), entropy(other, bins)
    else:
        h_own = sum(map(abs, own)) / sum(map(abs, own + other))
        h_other = sum(map(abs, other)) / sum(map(abs, own + other))
    return 1 / (1 + math.exp(-alpha * (h_own - h_other)))


def peers(make):
    """Two modules that differ in every float."""
    pair = make().double(), make().double()
    for module in pair:
        for tensor in module.state_dict().values():
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                tensor.normal_()
    return pair


def snapshot(module):
    return copy.deepcopy(module.state_dict())


def assert_same(state, other):
    torch.testing.assert_close(dict(state), dict(other), rtol=0, atol=0, equal_nan=True)


def network():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 6), nn.LayerNorm(6))


def holding(*values):
    layer = nn.Linear(len(values), 1, bias=False)
    layer.weight.data = torch.tensor([values], dtype=torch.float32)
    return layer


@pytest.mark.parametrize(
    "options", [{}, {"alpha": 2.0, "bins": 4}, {"alpha": 0.0}, {"criterion": "l1", "alpha": 5.0}], ids=str
)
def test_layer_wise_follows_the_formula(options, monkeypatch):
    monkeypatch.setattr(_cooperate, "_BLOCK", 7)
    a, b = peers(network)
    a[1].num_batches_tracked.fill_(3)
    b[1].num_batches_tracked.fill_(8)
    old_a, old_b = snapshot(a), snapshot(b)
    kept = cooperate(a, b, **options)
    assert set(kept) == set(old_a) - {"1.num_batches_tracked"}
    for name in kept:
        weight = "0.weight" if name < "3" else "3.weight"
        for module, own, other in ((a, old_a, old_b), (b, old_b, old_a)):
            mu = coefficient(own[weight], other[weight], **options)
            torch.testing.assert_close(module.state_dict()[name], mu * own[name] + (1 - mu) * other[name])
        assert kept[name] == pytest.approx(1 - mu)
        assert torch.equal(a.state_dict()[name], b.state_dict()[name])
    assert (a[1].num_batches_tracked, b[1].num_batches_tracked) == (3, 8)


def test_the_maximum_is_counted_and_a_constant_has_no_entropy():
    a, b = holding(0, 0, 0, 1), holding(2, 2, 2, 2)
    h = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25))
    assert cooperate(a, b, alpha=1.0) == pytest.approx({"weight": 1 / (1 + math.exp(-h))})


@pytest.mark.parametrize("criterion", ["entropy", "l1"])
def test_zero_weights_and_a_huge_alpha(criterion):
    assert cooperate(holding(0, 0), holding(0, 0), criterion=criterion) == {"weight": 0.5}
    a, b = holding(0, 0), holding(1, 3)
    assert cooperate(a, b, criterion=criterion, alpha=1e9) == {"weight": 0.0}
    assert a.weight.tolist() == [[1, 3]]


@pytest.mark.parametrize("options", [{}, {"percentile": 30}, {"percentile": 100}, {"gamma": 0.4}], ids=str)
def test_parameter_wise_follows_the_formula(options):
    a, b = peers(network)
    old_a, old_b = snapshot(a), snapshot(b)
    kept = cooperate(a, b, method="parameter", **options)
    assert list(kept) == ["0.weight", "3.weight"]
    for module, own, other in ((b, old_b, old_a), (a, old_a, old_b)):
        expected = copy.deepcopy(own)
        for name in kept:
            cut = np.percentile(own[name].abs().numpy(), options.get("percentile", 50))
            for index in np.ndindex(own[name].shape):
                size = abs(own[name][index])
                if size < options["gamma"] if "gamma" in options else size <= cut:
                    expected[name][index] = other[name][index]
        assert_same(module.state_dict(), expected)
    assert kept == pytest.approx({name: (expected[name] == old_a[name]).numpy().mean() for name in kept})


def test_a_percentile_replaces_ties_and_gamma_does_not():
    a, b = holding(1, -1, 1, 5), holding(6, 7, 8, 9)
    cooperate(a, b, method="parameter", gamma=1.0)
    assert a.weight.tolist() == [[1, -1, 1, 5]]
    cooperate(a, b, method="parameter")
    assert (a.weight.tolist(), b.weight.tolist()) == ([[6, 7, 8, 5]], [[1, -1, 8, 9]])


FOLLOWERS = {
    "gru": (lambda: nn.GRU(4, 5), {"bias_ih_l0": "weight_ih_l0", "bias_hh_l0": "weight_hh_l0"}),
    "attention": (
        lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True),
        {"in_proj_bias": "in_proj_weight", "bias_k": "in_proj_weight", "out_proj.bias": "out_proj.weight"},
    ),
    "lists": (
        lambda: fastctr.nn.CIN(3, (4, 5), bias=True),
        {"biases.0": "weights.0", "biases.1": "weights.1"},
    ),
    "leading norm": (
        lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm((3, 4))),
        {"0.running_var": "1.weight", "3.weight": "2.weight"},
    ),
    "parametrized": (
        lambda: nn.Sequential(nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
        {"1.bias": "1.parametrizations.weight.original0"},
    ),
    "no weight": (lambda: nn.LayerNorm(9), {"weight": "weight", "bias": "bias"}),
}


@pytest.mark.parametrize(("make", "leaders"), FOLLOWERS.values(), ids=FOLLOWERS)
def test_biases_and_norms_take_their_layers_coefficient(make, leaders):
    a, b = peers(make)
    expected = {
        name: coefficient(a.state_dict()[weight], b.state_dict()[weight], "l1", 3.0)
        for name, weight in leaders.items()
    }
    kept = cooperate(a, b, criterion="l1", alpha=3.0)
    assert {name: kept[name] for name in leaders} == pytest.approx(expected)


def tied():
    module = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7))
    module[2].weight = module[0].weight
    return module


@pytest.mark.parametrize("options", METHODS, ids=str)
@pytest.mark.parametrize("by", ["parameter", "memory"])
def test_tied_weights_are_merged_once(options, by):
    a, b = peers(tied)
    loose = copy.deepcopy((a, b))
    for module in loose:
        module[2].weight = nn.Parameter(module[0].weight.detach().clone())
    if by == "memory":
        for module in (a, b):
            module[2].weight = nn.Parameter(module[0].weight.detach())
    cooperate(a, b, **options)
    cooperate(*loose, **options)
    for module, expected in zip((a, b), loose, strict=True):
        assert_same(module.state_dict(), expected.state_dict())
        assert module[2].weight.data_ptr() == module[0].weight.data_ptr()


class Odd(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
        self.register_buffer("ids", torch.randint(1 << 40, (4, 4)))
        self.register_buffer("flags", torch.rand(9) < 0.5)
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.register_buffer("absent", None)
        self.register_buffer("cache", torch.randn(int(torch.randint(1, 99, ()))), persistent=False)
        self.empty = nn.Parameter(torch.empty(0, 3))

    def get_extra_state(self):
        return "version 1"


@pytest.mark.parametrize("options", METHODS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constants_and_integers_are_left_alone(options, dtype):
    a, b = Odd().to(dtype), Odd().to(dtype)
    before = [copy.deepcopy(dict(module.named_buffers())) for module in (a, b)]
    weight = a.weight.clone()
    cooperate(a, b, alpha=1.0, **options)
    for module, buffers in zip((a, b), before, strict=True):
        assert_same(module.named_buffers(), buffers)
    assert not torch.equal(a.weight, weight)


@pytest.mark.parametrize("options", METHODS, ids=str)
def test_a_submodule_that_both_peers_hold_is_unchanged(options):
    shared = nn.Linear(4, 4)
    before = snapshot(shared)
    cooperate(nn.Sequential(shared, nn.Linear(4, 4)), nn.Sequential(shared, nn.Linear(4, 4)), **options)
    assert_same(shared.state_dict(), before)


def test_only_limits_the_scope():
    a, b = peers(lambda: nn.Sequential(*(nn.Linear(3, 3) for _ in range(11))))
    before = snapshot(a)
    everything = cooperate(*copy.deepcopy((a, b)), alpha=1.0)
    kept = cooperate(a, b, alpha=1.0, only=["1", "4.bias"])
    assert kept == {name: everything[name] for name in ("1.weight", "1.bias", "4.bias")}
    assert {name for name, tensor in a.state_dict().items() if not torch.equal(tensor, before[name])} == set(
        kept
    )


def test_an_optimiser_goes_on_with_the_merged_parameters():
    a, b = network(), network()
    optimizer = torch.optim.SGD(a.parameters(), lr=1.0)
    cooperate(a, b)
    a[0].weight.sum().backward()
    optimizer.step()
    torch.testing.assert_close(a[0].weight, b[0].weight - 1)


def spoiled(value):
    module = network()
    module[4].bias.data[0] = value
    return module


def untied():
    return nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7))


MISMATCHES = [
    (network, lambda: network()[:4], "only peer a has 4.weight"),
    (lambda: network()[:4], network, "only peer b has 4.weight"),
    (network, lambda: network()[:4].append(nn.LayerNorm(7)), r"4.weight is \[6\] .* a, but \[7\] .* peer b"),
    (network, lambda: network().double(), "0.weight is .*float32 in peer a, but .*float64"),
    (untied, tied, "2.weight is tied to 0.weight in peer b only"),
    (network, lambda: spoiled(math.nan), "4.bias of peer b holds a NaN"),
    (lambda: spoiled(math.inf), network, "4.bias of peer a holds a NaN or an infinity"),
]


@pytest.mark.parametrize(("make_a", "make_b", "message"), MISMATCHES)
def test_peers_that_cannot_merge_stay_whole(make_a, make_b, message):
    a, b = make_a(), make_b()
    before = snapshot(a), snapshot(b)
    with pytest.raises(ValueError, match=message):
        cooperate(a, b)
    assert_same(a.state_dict(), before[0])
    assert_same(b.state_dict(), before[1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_peers_merge_like_their_originals():
    peers = [nn.Sequential(nn.Linear(3, 3), nn.LayerNorm([2, 3])) for _ in range(2)]
    scripted = [torch.jit.script(copy.deepcopy(peer)) for peer in peers]
    assert cooperate(*scripted, "layer", "l1", 5.0) == cooperate(*peers, "layer", "l1", 5.0)
    assert_same(scripted[1].state_dict(), peers[1].state_dict())


def test_only_may_be_a_generator():
    assert list(cooperate(network(), network(), only=(name for name in ["0"]))) == ["0.weight", "0.bias"]


def test_a_state_dict_is_not_a_peer():
    with pytest.raises(TypeError, match=r"peer b must be an nn\.Module, got OrderedDict"):
        cooperate(network(), network().state_dict())


def test_one_module_twice_or_one_without_values():
    a = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="two modules, got one twice"):
        cooperate(a, a)
    for b in (nn.LazyLinear(2), nn.Linear(2, 2, device="meta")):
        with pytest.raises(ValueError, match="weight of peer b has no values yet"):
            cooperate(a, b)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "model"}, "method must be"),
        ({"criterion": "l2"}, "criterion must be"),
        ({"alpha": math.nan}, "alpha must be"),
        ({"bins": 1}, "bins must be"),
        ({"bins": 2.5}, "bins must be an integer"),
        ({"gamma": 0.1}, 'need method="parameter"'),
        ({"method": "parameter", "gamma": 0.1, "percentile": 5}, "not both"),
        ({"method": "parameter", "gamma": -1}, "gamma must be"),
        ({"method": "parameter", "percentile": 101}, "percentile must be"),
        ({"only": "0"}, "only must be a list"),
        ({"only": ["0", "head"]}, "only names 'head'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        cooperate(network(), network(), **options)
