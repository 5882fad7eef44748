"""`nn.Module` layers over `fastctr.ops`. Each owns its op's weights, under the same names."""

from .bi_interaction import BiInteraction
from .cin import CIN, CINLayer
from .cross import Cross
from .factorized_inner import FactorizedInner
from .field_attention import FieldAttention
from .field_aware_inner import FieldAwareInner
from .graph_propagate import GraphPropagate
from .outer_projection import OuterProjection
from .pairwise_attention import PairwiseAttention
from .pairwise_bilinear import PairwiseBilinear
from .pairwise_inner import PairwiseInner
from .pairwise_product import PairwiseProduct
from .target_attention import TargetAttention

__all__ = [
    "CIN",
    "BiInteraction",
    "CINLayer",
    "Cross",
    "FactorizedInner",
    "FieldAttention",
    "FieldAwareInner",
    "GraphPropagate",
    "OuterProjection",
    "PairwiseAttention",
    "PairwiseBilinear",
    "PairwiseInner",
    "PairwiseProduct",
    "TargetAttention",
]
