"""The table of ops. A row is all that the benchmarks and the generic tests know of an op."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import ops, reference
from . import _rivals as rivals

Config = dict[str, Any]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Row:
    """One op. A config holds the keywords of `inputs` and `flops`: `batch`, other sizes, and options."""

    name: str
    inputs: Callable[..., dict[str, Any]]  # the op's keyword arguments, drawn in float32 on the CPU
    flops: Callable[..., float]  # the least operations of forward plus backward
    usual: Function
    tuned: Function | None
    configs: Sequence[Config]  # what `fastctr bench` times; the first is the headline
    options: Sequence[Config] = ({},)  # the settings that tests cover, each laid over their own sizes
    kinked: Callable[[Config], bool] = lambda config: False  # has a ReLU, so rounding can flip a gradient

    @property
    def op(self) -> Function:
        return getattr(ops, self.name)

    @property
    def reference(self) -> Function:
        return getattr(reference, self.name)


def _draw(*shape: int, fan_in: int = 1) -> Tensor:
    return torch.randn(shape) / max(fan_in, 1) ** 0.5


def _cin_shapes(fields: int, layers: Sequence[int], split_half: bool) -> list[tuple[int, int, int]]:
    in_maps = [fields, *(size // 2 if split_half else size for size in layers[:-1])]
    return [(h, k, fields) for h, k in zip(layers, in_maps, strict=True)]


def _cin_inputs(
    batch: int,
    fields: int,
    dim: int,
    layers: Sequence[int],
    bias: bool = False,
    activation: str | None = None,
    split_half: bool = False,
) -> dict[str, Any]:
    return {
        "x": _draw(batch, fields, dim),
        "weights": [_draw(h, k, f, fan_in=k * f) for h, k, f in _cin_shapes(fields, layers, split_half)],
        "biases": [_draw(size) for size in layers] if bias else None,
        "activation": activation,
        "split_half": split_half,
    }


def _cin_flops(
    batch: int,
    fields: int,
    dim: int,
    layers: Sequence[int],
    bias: bool = False,
    activation: str | None = None,
    split_half: bool = False,
) -> float:
    """With the first layer folded to a triangle, and maps that are only pooled summed over D first."""
    total = 0.0
    for n, (h, k, f) in enumerate(_cin_shapes(fields, layers, split_half)):
        terms = f * (f + 1) / 2 if n == 0 else k * f
        only_pooled = 0 if activation else h if n == len(layers) - 1 else h // 2 if split_half else 0
        total += terms * ((h - only_pooled) * dim + (only_pooled + dim if only_pooled else 0))
    return 6 * batch * total


def _pair_count(fields: int) -> int:
    return fields * (fields - 1) // 2


def _bilinear_inputs(batch: int, fields: int, dim: int, kernel: str = "full") -> dict[str, Any]:
    matrix = [dim] * {"scalar": 0, "diagonal": 1, "full": 2}[kernel]
    return {
        "x": _draw(batch, fields, dim),
        "weight": _draw(_pair_count(fields), *matrix, fan_in=math.prod(matrix)),
    }


def _field_aware_inputs(
    batch: int,
    fields: int,
    dim: int,
    rows: int,
    values: bool = False,
    mixed: bool = False,
    split: bool = False,
) -> dict[str, Any]:
    """Each field has its own skewed share of the ids. `split` makes the table a list.

    `mixed` is the general case: ids that fields share, one to three slots a field, and pairs in no order,
    with repeats and i = j.
    """
    slots = [1 + field % 3 for field in range(fields)] if mixed else None
    skewed, share = torch.rand(batch, sum(slots) if slots else fields) ** 4, max(rows // fields, 1)
    ids = (skewed * rows).long() if mixed else ((skewed * share).long() + torch.arange(fields) * share) % rows
    pair = torch.arange(2 * fields + 1)
    return {
        "table": [_draw(rows, dim) for _ in range(fields)] if split else _draw(rows, fields, dim),
        "ids": ids,
        "values": _draw(*ids.shape) if values else None,
        "pairs": torch.stack([pair * 7, pair * pair // 3]) % fields if mixed else None,
        "slots": slots,
    }


def _attention_inputs(
    batch: int, fields: int, dim: int, width: int, scale: bool = False, return_weights: bool = False
) -> dict[str, Any]:
    return {
        "x": _draw(batch, fields, dim),
        "weight": _draw(width, dim, fan_in=dim),
        "bias": _draw(width),
        "projection": _draw(width, fan_in=width),
        "scale": 2 * torch.rand(batch, _pair_count(fields)) if scale else None,
        "return_weights": return_weights,
    }


def _sizes(batch: int, fields: int, dim: int, **more: Any) -> Config:
    return {"batch": batch, "fields": fields, "dim": dim, **more}


# The shapes are Criteo's (39 x 16), DLRM's (27 x 128) and Frappe's (10 x 10).
_ROWS = [
    Row(
        "bi_interaction",
        inputs=lambda batch, fields, dim: {"x": _draw(batch, fields, dim)},
        flops=lambda batch, fields, dim: 6 * batch * fields * dim,
        usual=rivals.bi_interaction_usual,
        tuned=None,
        configs=[_sizes(4096, 39, 16), _sizes(4096, 10, 10)],
    ),
    Row(
        "pairwise_inner",
        inputs=lambda batch, fields, dim, diagonal=False: {
            "x": _draw(batch, fields, dim),
            "diagonal": diagonal,
        },
        flops=lambda batch, fields, dim, diagonal=False: (
            3 * batch * fields * (fields - 1 + 2 * diagonal) * dim
        ),
        usual=rivals.pairwise_inner_usual,
        tuned=rivals.pairwise_inner_tuned,
        configs=[_sizes(4096, 39, 16), _sizes(512, 27, 128), _sizes(4096, 10, 10)],
        options=[{}, {"diagonal": True}],
    ),
    Row(
        "outer_projection",
        inputs=lambda batch, fields, dim, width: {
            "x": _draw(batch, fields, dim),
            "weight": _draw(width, dim, dim, fan_in=dim * dim),
        },
        flops=lambda batch, fields, dim, width: 3 * batch * width * dim * (dim + 1),
        usual=rivals.outer_projection_usual,
        tuned=rivals.outer_projection_tuned,
        configs=[_sizes(4096, 39, 16, width=128), _sizes(4096, 39, 64, width=64)],
    ),
    Row(
        "cin_layer",
        inputs=lambda batch, fields, dim, maps, width, bias=False: {
            "hidden": _draw(batch, maps, dim),
            "x": _draw(batch, fields, dim),
            "weight": _draw(width, maps, fields, fan_in=maps * fields),
            "bias": _draw(width) if bias else None,
        },
        flops=lambda batch, fields, dim, maps, width, bias=False: 6 * batch * width * maps * fields * dim,
        usual=rivals.cin_layer_usual,
        tuned=rivals.cin_layer_tuned,
        configs=[_sizes(512, 39, 16, maps=128, width=128)],
        options=[{}, {"bias": True}],
    ),
    Row(
        "cin",
        inputs=_cin_inputs,
        flops=_cin_flops,
        usual=rivals.cin_usual,
        tuned=rivals.cin_tuned,
        configs=[
            _sizes(512, 39, 16, layers=(128, 128)),
            _sizes(512, 39, 16, layers=(128, 128), activation="relu"),
            _sizes(4096, 10, 10, layers=(32, 32, 32)),
        ],
        options=[
            {},
            {"bias": True, "activation": "relu"},
            {"bias": True, "split_half": True},
            {"activation": "relu", "split_half": True},
        ],
        kinked=lambda config: config.get("activation") == "relu",
    ),
    Row(
        "pairwise_bilinear",
        inputs=_bilinear_inputs,
        flops=lambda batch, fields, dim, kernel="full": (
            8 * batch * _pair_count(fields) * dim * (dim if kernel == "full" else 1)
        ),
        usual=rivals.pairwise_bilinear_usual,
        tuned=rivals.pairwise_bilinear_tuned,
        configs=[_sizes(512, 39, 16)],
        options=[{"kernel": "scalar"}, {"kernel": "diagonal"}, {"kernel": "full"}],
    ),
    Row(
        "factorized_inner",
        inputs=lambda batch, fields, dim, width: {
            "x": _draw(batch, fields, dim),
            "theta": _draw(width, fields, fan_in=fields),
        },
        flops=lambda batch, fields, dim, width: 6 * batch * width * fields * dim,
        usual=rivals.factorized_inner_usual,
        tuned=rivals.factorized_inner_tuned,
        configs=[_sizes(4096, 39, 16, width=128)],
    ),
    Row(
        "field_aware_inner",
        inputs=_field_aware_inputs,
        flops=lambda batch, fields, dim, **_: 6 * batch * _pair_count(fields) * dim,
        usual=rivals.field_aware_inner_usual,
        tuned=rivals.field_aware_inner_tuned,
        configs=[_sizes(4096, 39, 4, rows=39_000)],
        options=[{}, {"split": True}, {"values": True}, {"values": True, "mixed": True}],
    ),
    Row(
        "pairwise_attention",
        inputs=_attention_inputs,
        flops=lambda batch, fields, dim, width, **_: 6 * batch * _pair_count(fields) * dim * width,
        usual=rivals.pairwise_attention_usual,
        tuned=rivals.pairwise_attention_tuned,
        configs=[_sizes(512, 39, 16, width=16)],
        options=[{}, {"scale": True, "return_weights": True}],
        kinked=lambda config: True,
    ),
    Row(
        "cross",
        inputs=lambda batch, features, depth: {
            "x": _draw(batch, features),
            "weights": _draw(depth, features, fan_in=features),
            "biases": _draw(depth, features),
        },
        flops=lambda batch, features, depth: 6 * batch * features * (depth + 1),
        usual=rivals.cross_usual,
        tuned=rivals.cross_tuned,
        configs=[{"batch": 4096, "features": 624, "depth": 4}],
    ),
    Row(
        "graph_propagate",
        inputs=lambda batch, fields, dim: {
            "h": _draw(batch, fields, dim),
            "adjacency": _draw(batch, fields, fields).softmax(2),
            "w_out": _draw(fields, dim, dim, fan_in=dim),
            "w_in": _draw(fields, dim, dim, fan_in=dim),
        },
        flops=lambda batch, fields, dim: 6 * batch * fields * dim * (2 * dim + fields),
        usual=rivals.graph_propagate_usual,
        tuned=rivals.graph_propagate_tuned,
        configs=[_sizes(512, 39, 16)],
    ),
]

TABLE = {row.name: row for row in _ROWS}
