"""What is swapped and what is left, and what an accelerated model can go through."""

import functools
import logging
import operator
import pickle
import runpy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import fastctr
from benchmarks import peer_models, peers
from benchmarks.peers import load
from fastctr.integrations._fingerprint import fingerprint
from fastctr.ops import _devices
from tests.support.probes import run_python

from .compare import SMALL, assert_same, build, functions_run, output, runs_ours, swapped, twins


def left_alone(model, reason):
    with pytest.warns(UserWarning, match=f"found nothing to swap.*{reason}"):
        fastctr.accelerate(model)
    return not swapped(model)


def test_the_log_names_what_was_swapped_and_what_was_left(caplog):
    names = {"a": "torchfm FFM", "b": "FuxiCTR CrossNet"}
    model = nn.ModuleDict({key: build(name).model for key, name in names.items()})
    model["c"] = peer_models.torchfm("FNFM", SMALL).model
    with caplog.at_level(logging.INFO, "fastctr"):
        fastctr.restore(fastctr.accelerate(model))
    assert caplog.messages == [
        "swapped a (FieldAwareFactorizationMachineModel): forward, as in torchfm 0.7.0",
        "swapped b (CrossNet): forward, as in FuxiCTR 2.3.10",
        "left c.ffm (FieldAwareFactorizationMachine): "
        "it gives a field-aware vector for each pair, and our op gives only their sums",
        "restored a (FieldAwareFactorizationMachineModel)",
        "restored b (CrossNet)",
    ]


@pytest.mark.filterwarnings("error")
def test_a_second_call_says_nothing(caplog):
    _, fast = twins("torchfm FFM")
    with caplog.at_level(logging.INFO, "fastctr"):
        fastctr.accelerate(fast.model)
    assert not caplog.messages


def test_nothing_to_swap_warns():
    assert left_alone(nn.Linear(2, 2), r"in Linear\. .*From PyTorch code to an op")
    assert left_alone(fastctr.models.AFM([3, 4]), r"in AFM\. ")  # FuxiCTR's zoo has a model of this name
    assert left_alone(peer_models.deepctr("DCN", SMALL, cross_parameterization="matrix").model, "matrix")
    assert left_alone(load("torchfm.layer").CrossNetwork(4, 0), "no layers")


@pytest.mark.parametrize("function", [fastctr.accelerate, fastctr.restore])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        function({})


def subclassed(module, **members):
    module.__class__ = type("Mine", (type(module),), members)
    return module


def test_a_subclass_that_changes_nothing_of_ours_is_swapped_and_stays_itself():
    example = build("RecBole AFM")
    kind = type(subclassed(example.model, predict=lambda self, batch: "mine"))
    fastctr.accelerate(example.model)
    assert runs_ours(example)
    assert example.model.predict(None) == "mine"
    assert type(fastctr.restore(example.model)) is kind


@pytest.mark.parametrize("method", ["forward", "afm_layer", "build_cross"])
def test_overrides_are_left_alone(method):
    model = subclassed(build("RecBole AFM").model, **{method: lambda self, x: x})
    assert left_alone(model, f"subclass with its own {method}")
    model = build("RecBole AFM").model
    setattr(model, method, lambda x: x)
    assert left_alone(model, f"has a {method} of its own")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("TorchRec DLRM", "inter_arch.triu_indices"),
        ("FuxiCTR inner_product", "triu_mask"),
        ("FuxiCTR AFM", "product_layer.triu_index"),
        ("FuxiCTR FmFM", "triu_index"),
        ("FuxiCTR FFMv2", "triu_mask"),
        ("FuxiCTR FFMv2", "tril_mask"),
        ("FuxiCTR ONNv2", "triu_mask"),
    ],
)
def test_another_choice_of_pairs_is_left_alone(name, path):
    """As a subclass makes it that has only an `__init__` of its own."""
    model = build(name).model
    pairs = operator.attrgetter(path)(model)
    pairs.data = pairs.flip(1)
    assert left_alone(model, "it selects other pairs")


def test_a_model_on_the_meta_device_is_swapped():
    kind = load("torchrec.models.dlrm").InteractionArch
    with torch.device("meta"):
        assert swapped(fastctr.accelerate(kind(3)))


def test_sums_are_float32_under_cuda_autocast(monkeypatch):
    monkeypatch.setattr(_devices, "obstacle", lambda device: None)
    layer = load("torchfm.layer").FactorizationMachine(reduce_sum=False)
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would want a GPU
    try:
        with FakeTensorMode():
            x = torch.empty(2, 3, 4, dtype=torch.float16, device="cuda")
            assert layer(x).dtype == fastctr.accelerate(layer)(x).dtype == torch.float32
    finally:
        torch.set_autocast_enabled("cuda", False)


def double_output(module):
    module.register_forward_hook(lambda module, args, result: 2 * result)


def double_input(module):
    module.register_forward_pre_hook(lambda module, args: 2 * args[0])


def double_gradient(module):
    module.register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))


def own_forward(module):
    module.forward = lambda x, forward=module.forward: forward(x).tanh()


def own_class(module):
    kind = type(module)
    subclassed(module, forward=lambda self, x: kind.forward(self, x).tanh())


def pruned(module):
    prune.l1_unstructured(module, "weight", 0.5)


CHANGES = [
    ("torchfm xDeepFM", "cin.conv_layers.1", change)
    for change in (double_output, double_input, double_gradient, own_forward, own_class, pruned)
] + [
    ("torchfm xDeepFM", "cin.conv_layers.0", parametrizations.weight_norm),
    ("torchfm xDeepFM", "cin.conv_layers.0", lambda conv: setattr(conv, "bias", None)),
    ("torchfm DCN", "cn.w.2", double_output),
    ("torchfm DCN", "cn.w.0", lambda linear: setattr(linear, "bias", nn.Parameter(torch.ones(1)))),
    ("torchfm AFM", "afm.attention", double_output),
    ("torchfm AFM", "afm.projection", double_output),
    ("torchfm FFM", "ffm", double_output),
    ("torchfm FFM", "ffm.embeddings.3", double_output),
    ("torchfm FFM", "ffm.embeddings.3", lambda table: setattr(table, "max_norm", 0.1)),
    ("torchfm FFM", "ffm.embeddings.3", lambda table: setattr(table, "padding_idx", 0)),
    ("deepctr-torch xDeepFM", "cin.conv1ds.0", double_output),
    ("FuxiCTR CIN", "cin_layer.layer_3", double_output),
    ("FuxiCTR CrossNet", "cross_net.0", double_output),
    ("FuxiCTR CrossNet", "cross_net.0.weight", double_output),
    ("FuxiCTR DIN", "attention_layer", double_output),
    ("FuxiCTR DIN", "attention_layer.mlp.0", double_output),
    ("FuxiCTR CrossNetMix", "gating.1", double_output),
    ("deepctr-torch DIN", "local_att.dnn.linears.0", double_output),
    ("torch-rechub attention", "W_K", double_output),
    ("torch-rechub FiBiNet", "bilinear_interaction.bilinear_layer.4", double_output),
    ("RecBole DIN", "att_mlp_layers.mlp_layers.1", double_output),
    ("RecBole AFM", "attlayer", double_output),
    ("RecBole AFM", "attlayer.w", double_output),
    ("RecBole xDeepFM", "conv1d_list.0", double_output),
    ("RecBole FFM", "ffm", double_output),
    ("RecBole FwFM", "dropout_layer", double_output),
]


@pytest.mark.parametrize(("name", "child", "change"), CHANGES)
def test_a_changed_child_is_not_bypassed(name, child, change):
    plain, late = twins(name)
    early = build(name)
    for example in (plain, late, early):
        change(example.model.get_submodule(child))
    assert left_alone(early.model, "it would bypass")
    assert_same(plain, late, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "child"), [("FuxiCTR AFM", "attention.3"), ("torchfm AutoInt", "self_attns.1")]
)
def test_a_changed_child_is_still_called_where_other_layers_are_swapped(name, child):
    plain, late = twins(name)
    early = build(name)
    for example in (plain, late, early):
        example.model.get_submodule(child).register_forward_pre_hook(lambda _, xs: tuple(2 * x for x in xs))
    assert swapped(fastctr.accelerate(early.model))
    assert_same(plain, late)
    assert_same(plain, early)


@pytest.mark.parametrize("child", ["cin", "cin.activation"])
def test_hooks_run_on_the_swapped_layer_and_on_children_that_it_still_calls(child):
    plain, fast = twins("deepctr-torch xDeepFM")
    for example in (plain, fast):
        double_output(example.model.get_submodule(child))
    assert runs_ours(fast)
    assert_same(plain, fast)


def test_a_parametrization_of_the_layer_itself():
    plain, fast = twins("torchfm vec kernel")
    kind = type(plain.model)
    for example in (plain, fast):
        parametrize.register_parametrization(example.model, "kernel", nn.Tanh())
    assert left_alone(plain.model, "it is parametrized")
    assert runs_ours(fast)
    assert_same(plain, fast)
    assert not swapped(fastctr.restore(fast.model))
    assert type(parametrize.remove_parametrizations(fast.model, "kernel")) is kind


def test_other_code_under_the_same_name_is_left_alone(monkeypatch):
    layers = load("torchfm.layer")
    original = layers.FieldAwareFactorizationMachine.forward
    saved = pickle.dumps(fastctr.accelerate(build("torchfm FFM").model))

    @functools.wraps(original)
    def newer(self, x):
        return 2 * original(self, x)

    monkeypatch.setattr(layers.FieldAwareFactorizationMachine, "forward", newer)
    assert left_alone(build("torchfm FFM").model, "its code differs from that of torchfm 0.7.0")
    with pytest.warns(UserWarning, match="no longer accelerated: its code differs"):
        assert not swapped(pickle.loads(saved))

    monkeypatch.setattr(layers.FactorizationMachine, "forward", eval("lambda self, x: x"))
    assert left_alone(layers.FactorizationMachine(), "its source cannot be read")


def test_a_fingerprint_follows_the_meaning_alone(tmp_path):
    sources = [
        "def f(x, n=0):\n    return x[:, n] * 0.5\n",
        'def f(x: int, n = 0) -> int:\n  """Words."""\n  return (x[:,n]  # more\n    * .5)\n',
        "def f(x, n=0):\n    return x[:, n] * 0.25\n",
        "def f(x, n=None):\n    return x[:, n] * 0.5\n",
        "def f(x, n=0):\n    return x[n, :] * 0.5\n",
    ]
    digests = []
    for n, source in enumerate(sources):
        (tmp_path / f"{n}.py").write_text(source)
        digests.append(fingerprint([runpy.run_path(tmp_path / f"{n}.py")["f"]]))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("torchfm FM", {}),
        ("torchfm xDeepFM", {}),
        ("torchfm DCN", {"depth": 2}),
        ("RecBole KD_DAGFM", {}),
        ("FuxiCTR inner_product", {}),
        ("FuxiCTR ONNv2", {}),
        ("TorchRec DLRM", {}),
    ],
)
def test_tiny_inputs_go_to_the_peer(name, changes, tiny_inputs):
    assert not runs_ours(twins(name, replace(SMALL, batch=2, **changes))[1])
    assert runs_ours(twins(name, replace(SMALL, batch=4096, **changes))[1])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepctr-torch xDeepFM", {}),
        ("RecBole xDeepFM", {}),
        ("torchfm xDeepFM", {"fields": 26, "dim": 16, "cin": (64,)}),
    ],
)
def test_few_samples_stay_with_a_cin_that_gains(name, changes, tiny_inputs):
    assert runs_ours(twins(name, replace(SMALL, batch=2, **changes))[1])


@pytest.mark.parametrize(("batch", "copies"), [(3, False), (4, True)])
def test_few_samples_use_a_large_kernel_as_it_is_stored(batch, copies, float64):
    plain, fast = twins("deepctr-torch outer PNN", replace(SMALL, batch=batch, dim=24))
    assert (fastctr.ops.pairwise_bilinear.__code__ in functions_run(lambda: output(fast))) == copies
    assert_same(plain, fast)


def test_inputs_that_no_op_takes_go_to_the_peer():
    layers = load("torchfm.layer")
    for layer, x in [
        (layers.FactorizationMachine(), torch.randn(2, 3, 4, 5)),
        (layers.InnerProductNetwork(), torch.arange(24).view(2, 3, 4)),
        (layers.CrossNetwork(4, 2), torch.randn(2, 3, 4)),
        (layers.OuterProductNetwork(3, 4), torch.randn(2, 3, 4, dtype=torch.float64)),
    ]:
        expected = layer(x)
        assert_close(fastctr.accelerate(layer)(x), expected)


def test_torchrec_traces_it():
    plain, fast = twins("TorchRec DLRM")
    traced = load("torchrec.fx").symbolic_trace(fast.model)
    assert_close(output(fast, traced), output(plain))


def test_a_pickle_is_accelerated_in_a_new_process(tmp_path):
    plain, fast = twins("torchfm FFM")
    torch.save((fast.model, fast.inputs, output(plain)), tmp_path / "model.pt")
    code = f"""
import sys, torch
sys.path.append({str(peers.FOLDER)!r})
model, inputs, expected = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
torch.testing.assert_close(model(*inputs), expected)
print(type(model).__module__)
"""
    assert run_python(code) == "fastctr.integrations._accelerate"


@pytest.mark.parametrize("name", ["torchfm AFM", "torchfm FFM", "torchfm xDeepFM", "torch-rechub DCN"])
def test_distributed_data_parallel_finds_no_unused_parameter(name, process_group):
    plain, fast = twins(name)
    for example, model in ((plain, plain.model), (fast, nn.parallel.DistributedDataParallel(fast.model))):
        torch.manual_seed(1)
        for _ in range(2):  # the second step is the one that would complain
            example.loss(model).backward()
    assert_close(*[[p.grad for p in example.model.parameters()] for example in (fast, plain)])
