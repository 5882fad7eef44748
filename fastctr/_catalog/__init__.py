"""The catalog of ops, a file each. A row is all that the benchmarks and the generic tests know of an op.

The shapes that are timed are Criteo's (39 x 16), DLRM's (27 x 128) and Frappe's (10 x 10).
"""

from . import (
    bi_interaction,
    cin,
    cin_layer,
    cross,
    factorized_inner,
    field_attention,
    field_aware_inner,
    graph_propagate,
    outer_projection,
    pairwise_attention,
    pairwise_bilinear,
    pairwise_inner,
    pairwise_product,
    target_projection,
)
from ._row import Config, Function, Row, at

__all__ = ["CATALOG", "Config", "Function", "Row", "at"]

# In the order of the benchmarks' reports.
_ROWS = [
    bi_interaction.ROW,
    pairwise_inner.ROW,
    outer_projection.ROW,
    cin_layer.ROW,
    cin.ROW,
    pairwise_bilinear.ROW,
    factorized_inner.ROW,
    field_aware_inner.ROW,
    pairwise_attention.ROW,
    cross.ROW,
    graph_propagate.ROW,
    field_attention.ROW,
    pairwise_product.ROW,
    target_projection.ROW,
]

CATALOG = {row.name: row for row in _ROWS}
