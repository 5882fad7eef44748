"""The fused ops. B is the batch, F the fields, D the embedding size and P the pairs of fields."""

from .bi_interaction import bi_interaction
from .cin import cin
from .cin_layer import cin_layer
from .outer_projection import outer_projection
from .pairwise_inner import pairwise_inner

__all__ = ["bi_interaction", "cin", "cin_layer", "outer_projection", "pairwise_inner"]
