"""The parts that the CTR models are built from, for models of your own."""

from ._embedding import FieldEmbedding, LinearTerm, SequenceEmbedding
from ._mlp import MLP
from ._recipe import Recipe
from .ctr._criterion import Criterion
from .ctr._model import CTRModel
from .ctr._without_tables import WithoutTables

__all__ = [
    "MLP",
    "CTRModel",
    "Criterion",
    "FieldEmbedding",
    "LinearTerm",
    "Recipe",
    "SequenceEmbedding",
    "WithoutTables",
]
