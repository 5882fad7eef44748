"""Models that score a user against an item, and the interactions that they are trained from."""

from ._interactions import Interactions
from .convncf import ConvNCF
from .gmf import GMF
from .lrml import LRML
from .mlp import MLP
from .neumf import NeuMF
from .nncf import NNCF
from .oncf import ONCF
from .transrec import TransRec

__all__ = ["GMF", "LRML", "MLP", "NNCF", "ONCF", "ConvNCF", "Interactions", "NeuMF", "TransRec"]
