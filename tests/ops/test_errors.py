"""Bad arguments get one message, whether the kernel, the reference or a tracer meets them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

import fastctr
from fastctr import ops
from fastctr.ops._errors import raise_with_its_type
from tests.support.case import draw
from tests.support.shapes import each_op


def _outcome(op, arguments):
    try:
        op(**arguments)
    except ValueError as error:
        return str(error)
    return None


def message(op, arguments):
    """The ValueError that every route raises, or None if all accept the arguments."""
    from_kernel = _outcome(op, arguments)
    with fastctr.use_reference():
        from_reference = _outcome(op, arguments)
    with FakeTensorMode() as mode:
        from_tracer = _outcome(op, pytree.tree_map_only(torch.Tensor, mode.from_tensor, arguments))
    assert from_kernel == from_reference == from_tracer
    return from_kernel


@each_op()
def test_wrong_rank(device, row, config):
    case = draw(row, config, device=device)
    for name, tensor in case.inputs.items():
        wrong = tensor[..., None, None]
        text = message(row.op, case.arguments({name: wrong}))
        assert text.startswith(f"{row.name}: {name} must be [")
        assert text.endswith(f"got {list(wrong.shape)}")


# Axes that the op ties to another, though its formula could do without.
TIED_BY_THE_OP = {("field_aware_inner", "table", 1), ("graph_propagate", "w_in", 1)}


@each_op()
def test_a_changed_size_is_refused_unless_the_reference_takes_it(device, row, config):
    case = draw(row, config, device=device)
    for name, tensor in case.inputs.items():
        for axis in range(tensor.dim()):
            arguments = case.arguments({name: torch.cat([tensor, tensor], axis)})
            text = message(row.op, arguments)
            if (row.name, name, axis) in TIED_BY_THE_OP:
                assert text.startswith(f"{row.name}: ")
            elif text:
                assert text.startswith(f"{row.name}: ")
                with pytest.raises((RuntimeError, ValueError, IndexError)):
                    row.reference(**arguments)
            else:
                torch.testing.assert_close(row.op(**arguments), row.reference(**arguments))


@each_op()
def test_integers_for_floats(device, row, config):
    case = draw(row, config, device=device)
    for name in case.differentiable:
        text = message(row.op, case.arguments({name: case.inputs[name].long()}))
        assert text.startswith(f"{row.name}: {name} must be float")
        assert text.endswith("got int64")


@each_op()
def test_mixed_dtypes(device, row, config):
    case = draw(row, config, device=device)
    for name in case.differentiable:
        text = message(row.op, case.arguments({name: case.inputs[name].float()}))
        assert text is None if len(case.differentiable) == 1 else name in text and "float32" in text


@each_op()
def test_mixed_devices(device, row, config):
    case = draw(row, config, device=device)
    other = "meta" if device.type == "cpu" else "cpu"
    for name, tensor in case.inputs.items():
        arguments = case.arguments({name: tensor.to(other)})
        with fastctr.use_reference():
            text = _outcome(row.op, arguments)
        assert _outcome(row.op, arguments) == text
        assert text is None if len(case.inputs) == 1 else name in text and other in text


@each_op()
def test_an_array_for_a_tensor(row, config):
    case = draw(row, config)
    for name, tensor in case.inputs.items():
        with pytest.raises((TypeError, RuntimeError), match=f"(?s){row.name}.*'{name.partition('[')[0]}s?'"):
            row.op(**case.arguments({name: tensor.numpy()}))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.bool, torch.complex64], ids=str
)
def test_dtypes_go_by_their_python_names(device, dtype):
    text = message(ops.bi_interaction, {"x": torch.zeros(2, 3, 4, dtype=dtype, device=device)})
    assert text.endswith(f"float16, bfloat16, float32 or float64, got {str(dtype).removeprefix('torch.')}")


X = torch.Size([2, 3, 4])


def _size(*sizes):
    return torch.Size(sizes)


@pytest.mark.parametrize(
    ("op", "arguments", "expected"),
    [
        (ops.bi_interaction, {"x": _size(2, 3)}, "x must be [B, F, D], got [2, 3]"),
        (ops.pairwise_inner, {"x": _size()}, "x must be [B, F, D], got []"),
        (ops.outer_projection, {"weight": _size(5, 4, 3)}, "weight must be [H, D=4, D=4], got [5, 4, 3]"),
        (
            ops.cin_layer,
            {"hidden": _size(1, 6, 4), "weight": _size(5, 6, 3)},
            "hidden must be [B=2, K, D=4], got [1, 6, 4]",
        ),
        (
            ops.cin_layer,
            {"hidden": X, "weight": _size(5, 3, 3), "bias": _size(1)},
            "bias must be [H=5], got [1]",
        ),
        (ops.cin_layer, {"hidden": X, "weight": _size(0, 3, 3)}, "weight must not be empty"),
        (ops.cin, {"weights": []}, "weights must have at least one entry, got none"),
        (ops.cin, {"weights": [_size(0, 3, 3)]}, "weights[0] must not be empty"),
        (
            ops.cin,
            {"weights": [_size(3, 3, 3)] * 2, "biases": [_size(3)]},
            "biases must have 2 entries, got 1",
        ),
        (
            ops.cin,
            {"weights": [_size(3, 3, 3)] * 2, "split_half": True},
            "weights[0] must have an even number of maps to split, got 3",
        ),
        (
            ops.cin,
            {"weights": [_size(4, 3, 3), _size(5, 4, 3)], "split_half": True},
            "weights[1] must be [H, K=2, F=3], got [5, 4, 3]",
        ),
        (
            ops.cin,
            {"weights": [_size(4, 3, 3)], "activation": "tanh"},
            "activation must be None or \"relu\", got 'tanh'",
        ),
        (ops.pairwise_bilinear, {"weight": _size(6, 4)}, "weight must be [P=3, D=4], got [6, 4]"),
        (ops.pairwise_bilinear, {"weight": _size()}, "weight must be [P=3], got []"),
        (ops.factorized_inner, {"theta": _size(5, 4)}, "theta must be [H, F=3], got [5, 4]"),
        (
            ops.pairwise_attention,
            {"weight": _size(0, 4), "bias": _size(0), "projection": _size(0)},
            "weight must not be empty",
        ),
        (
            ops.pairwise_attention,
            {"weight": _size(5, 4), "bias": _size(5), "projection": _size(5), "scale": _size(2, 1)},
            "scale must be [B=2, P=3], got [2, 1]",
        ),
        (
            ops.cross,
            {"x": _size(2, 3), "weights": _size(0, 3), "biases": _size(0, 3)},
            "weights must have at least one layer, got none",
        ),
    ],
)
def test_message(device, op, arguments, expected):
    def fill(value):
        if isinstance(value, list):
            return [fill(item) for item in value]
        return torch.zeros(value, device=device) if isinstance(value, torch.Size) else value

    filled = {name: fill(value) for name, value in ({"x": X} | arguments).items()}
    assert message(op, filled) == f"{op.__name__}: {expected}"


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ({"table": []}, "table must not be an empty list"),
        ({"table": torch.zeros(0, 3, 4)}, "table must not be empty"),
        ({"table": [torch.zeros(n, 4) for n in (7, 7, 6)]}, "table[2] must be [V=7, D=4], got [6, 4]"),
        ({"ids": torch.zeros(2, 3)}, "ids must be int32 or int64, got float32"),
        ({"pairs": torch.zeros(2, 1, dtype=torch.int16)}, "pairs must be int32 or int64, got int16"),
        ({"pairs": torch.zeros(3, 2, dtype=torch.int64)}, "pairs must be [T=2, P], got [3, 2]"),
        ({"slots": [1, 2]}, "slots must have 3 entries, got 2"),
        ({"slots": [1, 0, 2]}, "slots must be at least 1 each, got 0"),
        ({"slots": [1, 2, 1]}, "ids must be [B, S=4], got [2, 3]"),
    ],
)
def test_message_of_field_aware_inner(device, changed, expected):
    arguments = {"table": torch.zeros(7, 3, 4), "ids": torch.zeros(2, 3, dtype=torch.int64)} | changed
    arguments = pytree.tree_map_only(torch.Tensor, lambda t: t.to(device), arguments)
    assert message(ops.field_aware_inner, arguments) == f"field_aware_inner: {expected}"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("field_aware_inner: ids must be [B, S=4], got [2, 3]", ValueError),
        ("field_aware_inner: ids[0, 1] must be in [0, 7), got 9", IndexError),
    ],
)
def test_a_refusal_that_arrives_as_a_runtime_error_gets_its_type(message, expected):
    with pytest.raises(expected) as caught:
        raise_with_its_type(RuntimeError(message), torch.ops.fastctr.field_aware_inner.default, [])
    assert str(caught.value) == message


@pytest.mark.parametrize("message", ["fastctr: CUDA error: no device", "view: of another op", "no name"])
def test_other_runtime_errors_stay(message):
    assert raise_with_its_type(RuntimeError(message), torch.ops.fastctr.cin.default, []) is None
