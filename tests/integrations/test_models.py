"""Each peer's own models, before and after."""

import copy
import inspect
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import fastctr
from benchmarks.peer_models import EXAMPLES
from benchmarks.peers import load
from fastctr.integrations import _accelerate, _fuxictr_zoo

from .compare import (
    SMALL,
    assert_same,
    build,
    gradients,
    gradients_of,
    leaves,
    output,
    runs_ours,
    swapped,
    twins,
)

EXACT = {"rtol": 1e-9, "atol": 1e-11}

each_example = pytest.mark.parametrize("name", EXAMPLES)


@each_example
def test_results_and_gradients_agree(name, float64):
    plain, fast = twins(name)
    assert runs_ours(fast)
    output(plain)  # so that batch norm has seen as much
    for path, swap in swapped(fast.model).items():  # callers may name the arguments
        original = getattr(type(plain.model.get_submodule(path)), swap.method)
        theirs, ours = (inspect.signature(f).parameters.values() for f in (original, swap.replacement))
        assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]
    assert_same(plain, fast, **EXACT)
    plain.model.eval()
    fast.model.eval()
    assert_same(plain, fast, **EXACT)


def each_example_but(*failing):
    """Those on which the peer's own code fails. A layer of each is an example by itself."""
    return pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in failing])


@each_example_but("deepctr-torch DCNMix", "torch-rechub DCNv2")
def test_a_batch_of_one_agrees(name):
    plain, fast = twins(name, replace(SMALL, batch=1))
    grads = [gradients_of(output(example, example.model.eval()), example) for example in (fast, plain)]
    assert_close(*grads, rtol=1e-3, atol=1e-4)
    with torch.inference_mode():
        assert_close(output(fast), output(plain))


@each_example_but("deepctr-torch AutoInt")
def test_autocast_keeps_the_dtype_and_the_gradients(name):
    results, grads = [], []
    for example in twins(name):
        example.model.eval()  # batch norm over a few samples would magnify the rounding
        with torch.autocast("cpu", torch.bfloat16):
            results.append(output(example))
        grads.append(gradients_of(results[-1], example))
    assert_close(*results, rtol=0.05, atol=0.05)
    assert torch.dist(*grads) <= 0.1 * grads[0].norm()


@each_example
def test_an_earlier_optimiser_trains_it_and_checkpoints_pass_both_ways(name, float64):
    plain, fast = build(name), build(name)
    parameters = dict(fast.model.named_parameters())
    optimisers = [
        torch.optim.Adam(leaves(example), lr=0.01, eps=1e-4, weight_decay=0.01) for example in (plain, fast)
    ]
    fastctr.accelerate(fast.model)
    assert [(k, id(p)) for k, p in fast.model.named_parameters()] == [
        (k, id(p)) for k, p in parameters.items()
    ]
    for example, optimiser in zip((plain, fast), optimisers, strict=True):
        torch.manual_seed(1)
        for _ in range(3):
            optimiser.zero_grad()
            example.loss(example.model).backward()
            optimiser.step()
    assert_close(fast.model.state_dict(), plain.model.state_dict(), rtol=1e-7, atol=1e-9)
    assert_close(leaves(fast), leaves(plain), rtol=1e-7, atol=1e-9)
    fast.model.load_state_dict(plain.model.state_dict())
    plain.model.load_state_dict(fast.model.state_dict())


@each_example
def test_a_second_call_a_copy_and_restore(name, tiny_inputs):
    plain, fast = twins(name)
    classes = [type(module) for module in fast.model.modules()]
    assert repr(fast.model) == repr(plain.model)
    fastctr.accelerate(fast.model)
    assert [type(module) for module in fast.model.modules()] == classes

    twin = copy.deepcopy(fast.model)
    assert fastctr.restore(fast.model) is fast.model
    assert [type(m) for m in fast.model.modules()] == [type(m) for m in plain.model.modules()]
    assert [type(module) for module in twin.modules()] == classes
    assert not set(twin.parameters()) & set(fast.model.parameters())
    assert_close(output(fast), output(plain), rtol=0, atol=0)
    assert_close(output(fast, twin), output(plain))


# Between them, these have each kind of check that a swapped method makes.
@pytest.mark.parametrize(
    "name",
    [
        "torchfm FFM",
        "torchfm AFM",
        "torchfm xDeepFM, split",
        "FuxiCTR CrossNet",
        "deepctr-torch xDeepFM",
        "deepctr-torch scaled attention",
        "FuxiCTR bilinear V2",
        "FuxiCTR DIN",
        "TorchRec mixture",
    ],
)
def test_compiles_into_one_graph(name, tiny_inputs):
    plain, fast = twins(name, replace(SMALL, dropout=0.0))
    torch.compiler.reset()
    backend = "aot_eager" if name == "torchfm FFM" else "eager"
    compiled = torch.compile(fast.model, fullgraph=True, backend=backend)
    assert_close(output(fast, compiled), output(plain))
    assert_close(gradients(fast, compiled), gradients(plain))


@pytest.mark.parametrize("peer", [p for p in _accelerate._PEERS if "zoo" not in p.name], ids=lambda p: p.name)
def test_every_declared_layer_exists_and_every_swap_has_an_example(peer):
    for path in peer.left:
        module, _, name = path.rpartition(".")
        assert getattr(load(module), name).__module__ == module
    library = peer.name.split()[0]
    names = [n for n, make in EXAMPLES.items() if n.startswith(library) and "fuxictr_zoo" not in repr(make)]
    found = {swap for n in names for swap in swapped(fastctr.accelerate(build(n).model)).values()}
    assert found == set(peer.swaps.values())


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("deepctr-torch AFM", lambda model: model.fm.normalized_att_score),
        ("deepctr-torch AutoInt", lambda model: model.int_layers[1].normalized_att_scores),
        ("deepctr-torch scaled attention", lambda layer: layer.normalized_att_scores),
        ("RecBole FiGNN", lambda model: model.graph),
    ],
)
def test_attention_weights_are_left_where_users_read_them(name, read):
    plain, fast = twins(name)
    output(plain)
    output(fast)
    assert_close(read(fast.model), read(plain.model))


def test_dropout_on_attention_weights_runs_the_peers_code_in_training_only():
    plain, fast = twins("torch-rechub attention")
    plain.model.dropout, fast.model.dropout = torch.nn.Dropout(0.5), torch.nn.Dropout(0.5)
    assert_close(output(fast), output(plain), rtol=0, atol=0)
    fast.model.eval()
    assert runs_ours(fast)


@pytest.mark.parametrize("name", ["FuxiCTR DIN", "FuxiCTR DIN, softmax", "deepctr-torch DIN, softmax"])
def test_an_empty_history_gives_what_the_peer_gives(name):
    plain, fast = twins(name)
    plain.inputs[2][0] = fast.inputs[2][0] = 0
    assert_same(plain, fast)


@pytest.mark.parametrize("name", ["FuxiCTR bilinear", "FuxiCTR bilinear, each", "FuxiCTR bilinear V2"])
def test_a_bilinear_layer_given_other_fields_does_what_the_peer_does(name):
    x = torch.randn(2, SMALL.fields + 1 if "V2" in name else SMALL.fields - 1, SMALL.dim)
    assert_close(*[example.model(x) for example in twins(name)])


def test_recbole_field_weights_get_their_gradient():
    """They are a plain tensor, and not among the parameters."""
    found = []
    for example in twins("RecBole FwFM, shared fields"):
        found += torch.autograd.grad(output(example).sum(), example.model.weight)
    assert_close(*found)


@pytest.mark.parametrize("activation", ["ReLU", "identity", "None", "tanh"])
def test_recbole_cin_takes_its_activation(activation):
    x = torch.randn(2, SMALL.fields, SMALL.dim)
    models = [example.model for example in twins("RecBole xDeepFM")]
    assert_close(*[model.compressed_interaction_network(x, activation=activation) for model in models])


@pytest.mark.parametrize("name", ["torchfm FFM", "torchfm outer PNN", "torchfm AFM", "torch-rechub FFM"])
def test_an_empty_batch(name):
    plain, fast = twins(name, replace(SMALL, batch=0))
    if name == "torchfm outer PNN":  # the model's own `view` is ambiguous when empty
        x = torch.zeros(0, SMALL.fields, SMALL.dim)
        assert_close(fast.model.pn(x), plain.model.pn(x))
    else:
        assert_close(output(fast), output(plain))


def test_deepctr_fits_with_its_own_loop():
    predictions = []
    for example in twins("deepctr-torch xDeepFM"):
        columns = dict(zip(SMALL.names, example.inputs[0].t().numpy(), strict=True))
        example.model.compile("sgd", "binary_crossentropy")
        example.model.fit(columns, SMALL.labels().numpy(), batch_size=4, epochs=2, shuffle=False, verbose=0)
        predictions.append(example.model.predict(columns))
    assert_close(*predictions, rtol=1e-4, atol=1e-5)


def test_the_zoo_layout_without_a_diagonal():
    """No package holds FuxiCTR's zoo, so this much of it is also checked against the formula."""
    model = type("Model", (), {"num_fields": 4})
    tables = list(torch.randn(3, 2, 4, 5))
    pairs = [(tables[j - 1][:, i] * tables[i][:, j]).sum(1) for i in range(4) for j in range(i + 1, 4)]
    pairs = torch.stack(pairs, dim=1)
    swaps = _fuxictr_zoo.peer.swaps
    assert_close(swaps["ONN"].replacement(model, tables), pairs)
    assert_close(swaps["FFM"].replacement(model, tables), pairs.sum(1, keepdim=True))
    assert_close(swaps["FFMv2"].replacement(model, torch.stack(tables, dim=2)), pairs.sum(1, keepdim=True))
