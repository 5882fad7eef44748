"""`nn.Module` layers over `fastctr.ops`. Each owns its op's weights, under the same names."""

from .bi_interaction import BiInteraction
from .cin import CIN, CINLayer
from .outer_projection import OuterProjection
from .pairwise_inner import PairwiseInner

__all__ = ["CIN", "BiInteraction", "CINLayer", "OuterProjection", "PairwiseInner"]
