from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


def graph_propagate(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor) -> Tensor:
    """W_in[i] times the sum over j of A[i,j] W_out[j] h_j: the messages of one step of Fi-GNN.

    Args:
        h: [B,F,D]
        adjacency: [B,F,F]
        w_out: [F,D,D], each as (out, in)
        w_in: [F,D,D], likewise

    Returns:
        [B,F,D]
    """
    return _op(h, adjacency, w_out, w_in, matmul_tf32())


def _reference(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor, tf32: bool) -> Tensor:
    return reference.graph_propagate(h, adjacency, w_out, w_in)


def _shapes(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor, tf32: bool) -> list[list[int]]:
    shapes = Shapes("graph_propagate", "h", h)
    shapes.check("h", h, "BFD")
    shapes.check("adjacency", adjacency, "BFF")
    shapes.check("w_out", w_out, "FDD")
    shapes.check("w_in", w_in, "FDD")
    return [shapes.of("BFD")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    w_out, w_in = draw(FIELDS, DIM, DIM), draw(FIELDS, DIM, DIM)
    return [(draw(BATCH, FIELDS, DIM), draw(BATCH, FIELDS, FIELDS), w_out, w_in, tf32)]


_op = FusedOp("graph_propagate", _reference, _shapes, _samples, batched=("h", "adjacency"))
