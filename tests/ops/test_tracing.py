"""torch.compile, torch.export, AOTInductor, torch.fx and ONNX."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import fastctr
from tests.support.accuracy import Judge, assert_agree
from tests.support.case import draw
from tests.support.probes import kernels_called
from tests.support.shapes import FEW, ROWS, configure, each_op, each_option

KERNELS = {row.name + direction for row in ROWS for direction in ("", "_backward")}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class AllOps(torch.nn.Module):
    """Every op in one graph, so that a slow compiler starts once."""

    def __init__(self, batch, dtype=torch.float64, device="cpu", every_option=False):
        super().__init__()
        self.cases = [
            draw(row, configure(row, {"batch": batch}, option), dtype, device)
            for row in ROWS
            for option in (row.options if every_option else row.options[-1:])
        ]
        self.calls = [case.bind(case.row.op, list(case.inputs)) for case in self.cases]

    def forward(self, groups):
        return [call(*tensors) for call, tensors in zip(self.calls, groups, strict=True)]

    def inputs(self):
        return [list(case.inputs.values()) for case in self.cases]

    def dynamic_batch(self):
        batch = {0: torch.export.Dim("batch")}
        return ([[batch if name in case.batched else None for name in case.inputs] for case in self.cases],)

    def check(self, function):
        """`function`, a traced form of this module, has the reference's results and gradients."""
        groups = [
            [t.detach().requires_grad_(t.is_floating_point()) for t in group] for group in self.inputs()
        ]
        results = function(groups)
        grads = [grad for case in self.cases for grad in case.grads.values()]
        torch.autograd.backward([result for group in results for result in group], grads)
        for case, tensors, outputs in zip(self.cases, groups, results, strict=True):
            found = {name: output.detach() for name, output in zip(case.grads, outputs, strict=True)}
            named = dict(zip(case.inputs, tensors, strict=True))
            found |= {f"grad of {name}": named[name].grad.to_dense() for name in case.differentiable}
            Judge(case).check(found, label=case.row.name)


def transposed(_, tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def dispatcher_calls(case, wanted):
    """The dispatcher ops that a run of the case reaches, with their arguments."""
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "fastctr":
                calls.append((function, args))
            return function(*args, **kwargs or {})

    with Record():
        case.run(case.row.op, wanted)
    return calls


@each_op()
def test_opcheck(device, row, config):
    (forward, arguments), (backward, more) = dispatcher_calls(draw(row, config, device=device), None)
    torch.library.opcheck(forward, arguments)
    # A backward op is never differentiated: second order goes through the reference.
    torch.library.opcheck(backward, pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, more))


@each_option(FEW, FEW | {"batch": 0})
def test_fakes_have_the_shapes_and_strides_of_the_kernels(device, row, config):
    case = draw(row, config, device=device).map(transposed)
    for op, arguments in dispatcher_calls(case, None) + dispatcher_calls(case, case.differentiable[-1:]):
        with torch.no_grad():
            real = op(*arguments)
            fake = op(*pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments))
        assert [(t.shape, t.stride(), t.dtype) for t in fake] == [
            (t.shape, t.stride(), t.dtype) for t in real
        ]


@each_op()
def test_compile_with_transposed_inputs_and_one_wanted_gradient(device, row, config):
    case = draw(row, config, device=device).map(transposed)
    compiled = torch.compile(case.bind(row.op), fullgraph=True, backend="aot_eager")
    wanted = case.differentiable[-1:]
    assert_agree(case.run_bound(compiled, wanted), case.run(row.reference, wanted))


def test_inductor(device):
    module = AllOps(3, torch.float32, device)
    module.cases = [case.map(transposed) for case in module.cases]
    compiled = torch.compile(module, fullgraph=True)
    with torch.compiler.config.patch(force_disable_caches=True):  # their keys do not cover our fakes
        module.check(compiled)
    with kernels_called() as names:
        module.check(compiled)
    assert names == KERNELS


def test_aot_inductor(device, tmp_path):
    """With every option, since it passes lists and optional arguments in a way of its own."""
    module = AllOps(3, torch.float32, device, every_option=True)
    program = torch.export.export(module, (module.inputs(),))
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "ops.pt2"))
    found = torch._inductor.aoti_load_package(package)(module.inputs())
    torch.testing.assert_close(found, module(module.inputs()), rtol=0, atol=0)


def test_one_compiled_graph_serves_every_batch(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(AllOps(3, device=device), fullgraph=True, backend=counter)
    for batch in (3, 11, 70):  # the second marks the batch as dynamic
        AllOps(batch, device=device).check(compiled)
    assert counter.frame_count == 2


def test_use_reference_around_compiled_code(device):
    module = AllOps(3, device=device)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for enabled in (False, True, False):
        with fastctr.use_reference(enabled):
            compiled(module.inputs())
            with kernels_called() as names:
                module.check(compiled)
        assert names == (set() if enabled else KERNELS)


def test_compile_under_autocast(device):
    module = AllOps(3, torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        found = torch.compile(module, fullgraph=True, backend="aot_eager")(module.inputs())
        torch.testing.assert_close(found, module(module.inputs()), rtol=0, atol=0)
    assert {result.dtype for results in found for result in results} == {torch.bfloat16}


@pytest.mark.parametrize("strict", [False, True])
def test_backward_through_a_saved_export_at_another_batch(device, strict):
    module, file = AllOps(3, device=device), io.BytesIO()
    program = torch.export.export(
        module, (module.inputs(),), dynamic_shapes=module.dynamic_batch(), strict=strict
    )
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    with kernels_called() as names:
        AllOps(11, device=device).check(loaded)
    assert names == KERNELS


def test_forward_mode_through_an_export_is_an_error_and_not_zeros(device):
    x = torch.randn(3, 4, 5, device=device)
    exported = torch.export.export(fastctr.nn.BiInteraction(), (x,)).module()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        exported(forward_ad.make_dual(x, x.cos()))
    with pytest.raises(NotImplementedError, match="use_reference"):
        torch.func.grad(lambda x: exported(x).sum())(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_export_follows_autocast(device, mode):
    model = torch.nn.Sequential(torch.nn.Linear(5, 5), fastctr.nn.FactorizedInner(4, 6)).to(device)
    x = torch.randn(3, 4, 5, device=device)
    exported = torch.export.export(model, (x,)).module()
    with mode(), torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(exported(x), model(x))


@each_op()
def test_fx(device, row, config):
    case = draw(row, config, device=device)
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    names = case.differentiable + [name for name in case.inputs if name not in case.differentiable]
    proxies = [torch.fx.Proxy(graph.placeholder(f"input{n}"), tracer) for n in range(len(names))]
    graph.output(tuple(result.node for result in case.bind(row.op, names)(*proxies)))
    module = torch.fx.GraphModule({}, graph)
    indices = [case.inputs[name] for name in names[len(case.differentiable) :]]
    assert_agree(case.run_bound(lambda *leaves: module(*leaves, *indices)), case.run(row.reference))


@pytest.mark.cpu_only
@pytest.mark.parametrize("dynamo", [True, False], ids=["export", "torchscript"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_onnx_with_a_dynamic_batch(tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    module, path = AllOps(3, torch.float32).eval(), str(tmp_path / "ops.onnx")
    inputs = [(f"{c.row.name}.{name}", name in c.batched) for c in module.cases for name in c.inputs]
    names = [name for name, _ in inputs]
    if dynamo:
        options = {"dynamic_shapes": module.dynamic_batch(), "verbose": False}
    else:
        options = {"dynamic_axes": {name: {0: "batch"} for name, batched in inputs if batched}}
    torch.onnx.export(module, (module.inputs(),), path, input_names=names, dynamo=dynamo, **options)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for batch in (1, 11):
        other = AllOps(batch, torch.float32)
        feed = dict(zip(names, (t.numpy() for group in other.inputs() for t in group), strict=True))
        expected = [result.numpy() for results in other(other.inputs()) for result in results]
        torch.testing.assert_close(session.run(None, feed), expected, rtol=1e-5, atol=1e-5)
