from collections.abc import Sequence

from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, WIDTH, Draw
from ._precision import conv_tf32
from ._shapes import Shapes


def cin(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    activation: str | None = None,
    split_half: bool = False,
) -> Tensor:
    """xDeepFM's compressed interaction network: a stack of `cin_layer`, its maps summed over D.

    Args:
        x: [B,F,D]
        weights: [H,K,F] for each layer. K is F in the first, then the maps that the layer before passes on.
        biases: [H] for each layer
        activation: None or "relu"
        split_half: in all layers but the last, pass on the first half of the maps and pool only the second

    Returns:
        [B,maps], the pooled maps of all layers in order
    """
    if activation not in (None, "relu"):
        raise ValueError(f'cin: activation must be None or "relu", got {activation!r}')
    biases = None if biases is None else list(biases)
    return _op(x, list(weights), biases, activation == "relu", split_half, conv_tf32())


def _reference(
    x: Tensor, weights: list[Tensor], biases: list[Tensor] | None, relu: bool, split_half: bool, tf32: bool
) -> Tensor:
    return reference.cin(x, weights, biases, "relu" if relu else None, split_half)


def _shapes(
    x: Tensor, weights: list[Tensor], biases: list[Tensor] | None, relu: bool, split_half: bool, tf32: bool
) -> list[list[int]]:
    shapes = Shapes("cin", "x", x)
    shapes.check("x", x, "BFD")
    if not weights:
        shapes.fail("weights must have at least one entry, got none")
    if biases and len(biases) != len(weights):
        shapes.fail(f"biases must have {len(weights)} entries, got {len(biases)}")
    batch, onward, dim = shapes.of("BFD")
    columns, saved = 0, []
    for layer, weight in enumerate(weights):
        shapes.sizes.pop("H", None)
        shapes.sizes["K"] = onward
        shapes.check(f"weights[{layer}]", weight, "HKF")
        if biases:
            shapes.check(f"biases[{layer}]", biases[layer], "H")
        if weight.numel() == 0:
            shapes.fail(f"weights[{layer}] must not be empty")
        maps, last = weight.shape[0], layer == len(weights) - 1
        split = split_half and not last
        if split and maps % 2:
            shapes.fail(f"weights[{layer}] must have an even number of maps to split, got {maps}")
        onward = maps // 2 if split else maps
        columns += onward
        if relu or not last:
            saved.append([batch, maps if relu else onward, dim])
    return [[batch, columns], *saved]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    x = draw(BATCH, FIELDS, DIM)
    weights = [draw(WIDTH, FIELDS, FIELDS), draw(WIDTH, WIDTH // 2, FIELDS)]
    biases = [draw(WIDTH), draw(WIDTH)]
    return [(x, weights, biases, relu, True, tf32) for relu in (False, True)]


_op = FusedOp("cin", _reference, _shapes, _samples)
