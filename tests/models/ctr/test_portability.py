"""Autocast, copies, torch.compile, torch.export, torch.func and ONNX."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import fastctr

from .variants import BY_NAME, every_model, every_variant, logits_and_gradients, over

BAD_ITEM = r"field 'item' must be in \[0, 6\), got 6"


def spoil(inputs):
    ids = inputs[0].clone()
    ids[-1, -1] = 6
    return ids, *inputs[1:]


def given(inputs):
    return tuple(t for t in inputs if t is not None)


def dynamic_batch(inputs):
    batch = torch.export.Dim("batch")
    return tuple({0: batch} for _ in inputs)


@every_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(variant, dtype, device):
    model, inputs = variant.scrambled(torch.float32).to(device), variant.inputs(32, torch.float32, device)
    expected = model(*inputs)
    with torch.autocast(device.type, dtype):
        logits, trained = model(*inputs), model.train()(*inputs)
    assert (logits - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
    trained.float().mean().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


@every_variant
def test_copies_give_the_same_logits(variant):
    model, inputs, file = variant.scrambled(), variant.inputs(4), io.BytesIO()
    torch.save(model.state_dict(), file)
    loaded = variant.build().double().eval()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(*inputs), model(*inputs))


@every_variant
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_the_meta_device_loads(variant, assign):
    model, inputs = variant.scrambled(torch.float32), variant.inputs(4, torch.float32)
    with torch.device("meta"):
        loaded = variant.build().eval()
    (loaded if assign else loaded.to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    assert torch.equal(loaded(*inputs), model(*inputs))


def check_compiled(variant, backend):
    """Tracing costs by the layer, so stacks are short. Sizes are NumPy's, which it takes for tensors."""
    shallow = {"hidden": (np.int64(8),), "attention_layers": 1}
    options = {key: shallow.get(key, value) for key, value in variant.options.items()}
    options = {key: np.int64(value) if type(value) is int else value for key, value in options.items()}
    torch.compiler.reset()
    model, inputs = variant.scrambled(torch.float32, **options).train(), variant.inputs(6, torch.float32)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    torch.testing.assert_close(logits_and_gradients(compiled, inputs), logits_and_gradients(model, inputs))
    with pytest.raises(IndexError, match=BAD_ITEM):
        compiled(*spoil(inputs))


@every_model
def test_compiles_to_one_graph(variant):
    check_compiled(variant, "aot_eager")


def test_inductor():
    check_compiled(BY_NAME["FM"], "inductor")


@over(["FM", "FFM"])
def test_a_sparse_model_compiles(variant):
    torch.compiler.reset()
    model, inputs = variant.scrambled(sparse=True), variant.inputs(6)
    logits, gradients = logits_and_gradients(torch.compile(model, backend="aot_eager"), inputs)
    expected = logits_and_gradients(model, inputs)
    assert [g.is_sparse for g in gradients] == [g.is_sparse for g in expected[1]]
    torch.testing.assert_close([g.to_dense() for g in gradients], [g.to_dense() for g in expected[1]])
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), logits)


@over(["DeepFM"])
def test_export_keeps_the_batch_free_and_the_id_check(variant):
    model, inputs = variant.scrambled(), given(variant.inputs(4))
    exported = torch.export.export(model, inputs, dynamic_shapes=dynamic_batch(inputs)).module()
    for batch in (1, 7):
        other = given(variant.inputs(batch))
        torch.testing.assert_close(exported(*other), model(*other))
    with pytest.raises(IndexError, match=BAD_ITEM):
        exported(*spoil(inputs))


def test_an_export_on_the_reference_holds_no_op_of_ours_and_still_refuses_a_bad_id():
    model, (ids, values, _) = BY_NAME["FM"].scrambled(), BY_NAME["FM"].inputs(4)
    with fastctr.use_reference():
        program = torch.export.export(model, (ids, values))
    assert not [node for node in program.graph.nodes if "fastctr" in str(node.target)]
    torch.testing.assert_close(program.module()(ids, values), model(ids, values))
    ids[0, 0] = 5  # would be the first row of the next field
    with pytest.raises(IndexError):
        program.module()(ids, values)


def test_the_id_check_is_a_well_formed_op():
    ids, starts, lasts = torch.tensor([[0, 1, 1], [2, 0, 1]]).T, torch.tensor([0, 2]), torch.tensor([1, 4])
    results = torch.library.opcheck(torch.ops.fastctr.table_rows, (ids, starts, lasts, '["a", "b"]'))
    assert set(results.values()) == {"SUCCESS"}


@every_model
def test_per_sample_gradients_with_torch_func(variant):
    model, inputs = variant.scrambled(sparse=True), given(variant.inputs(3))

    def logit(parameters, sample):
        return torch.func.functional_call(model, parameters, tuple(t[None] for t in sample)).sum()

    per_sample = torch.func.vmap(torch.func.grad(logit), in_dims=(None, 0))
    found = per_sample(dict(model.named_parameters()), inputs)
    expected = torch.autograd.grad(model(*inputs)[1].sum(), list(model.parameters()))
    torch.testing.assert_close([g[1] for g in found.values()], [g.to_dense() for g in expected])
    with pytest.raises(IndexError, match=BAD_ITEM):
        per_sample(dict(model.named_parameters()), spoil(inputs))


def test_an_ensemble_with_torch_func():
    members, inputs = [BY_NAME["FM"].scrambled() for _ in range(2)], BY_NAME["FM"].inputs(3)
    run = torch.func.vmap(lambda state: torch.func.functional_call(members[0], state, inputs))
    found = run(torch.func.stack_module_state(members))
    torch.testing.assert_close(found, torch.stack([member(*inputs) for member in members]))


def check_onnx(variant, path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, inputs = variant.scrambled(torch.float32, sparse=True), given(variant.inputs(4, torch.float32))
    names = ["ids", "values", "dense"][: len(inputs)]
    if dynamo:
        options = {"dynamic_shapes": dynamic_batch(inputs), "verbose": False}
    else:
        options = {"dynamic_axes": {name: {0: "batch"} for name in names}}
    torch.onnx.export(model, inputs, path, input_names=names, dynamo=dynamo, **options)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch in (1, 9):
        other = given(variant.inputs(batch, torch.float32))
        feed = {name: t.numpy() for name, t in zip(names, other, strict=True)}
        found = torch.from_numpy(session.run(None, feed)[0])
        torch.testing.assert_close(found, model(*other), rtol=1e-4, atol=1e-4)
    feed["ids"][0, 0] = 5  # would be the first row of the next field
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, feed)


@over(["DeepFM"])  # this exporter takes seconds a model, so the other one covers the table
def test_onnx_with_a_dynamic_batch(variant, tmp_path):
    check_onnx(variant, str(tmp_path / "model.onnx"), dynamo=True)


@every_variant
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_onnx_by_the_tracing_exporter(variant, tmp_path):
    check_onnx(variant, str(tmp_path / "model.onnx"), dynamo=False)
