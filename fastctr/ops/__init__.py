"""The fused ops. B is the batch, F the fields, D the embedding size and P the pairs of fields."""

from .bi_interaction import bi_interaction
from .cin import cin
from .cin_layer import cin_layer
from .cross import cross
from .factorized_inner import factorized_inner
from .field_attention import field_attention
from .field_aware_inner import field_aware_inner
from .graph_propagate import graph_propagate
from .outer_projection import outer_projection
from .pairwise_attention import pairwise_attention
from .pairwise_bilinear import pairwise_bilinear
from .pairwise_inner import pairwise_inner
from .pairwise_product import pairwise_product
from .target_projection import target_projection

__all__ = [
    "bi_interaction",
    "cin",
    "cin_layer",
    "cross",
    "factorized_inner",
    "field_attention",
    "field_aware_inner",
    "graph_propagate",
    "outer_projection",
    "pairwise_attention",
    "pairwise_bilinear",
    "pairwise_inner",
    "pairwise_product",
    "target_projection",
]
