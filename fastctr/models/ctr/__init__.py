"""Click-through-rate models: `model(ids, values=None, dense=None)` gives the logits, [B]."""

from .afm import AFM
from .autoint import AutoInt
from .dcn import DCN
from .deep_crossing import DeepCrossing
from .deepfm import DeepFM
from .din import DIN
from .dnn import DNN
from .esmm import ESMM
from .ffm import FFM
from .fignn import FiGNN
from .dcnv2 import DCNv2
from .dlrm import DLRM
from .fibinet import FiBiNET
from .final_mlp import FinalMLP
from .final_net import FinalNet
from .fwfm import FwFM
from .masknet import MaskNet
from .fm import FM
from .lr import LR
from .mmoe import MMoE
from .nfm import NFM
from .onn import ONN
from .pnn import PNN
from .wide_deep import WideDeep
from .xdeepfm import XDeepFM

__all__ = [
    "AFM",
    "DCN",
    "DIN",
    "DNN",
    "ESMM",
    "FFM",
    "FM",
    "DCNv2",
    "DLRM",
    "FiBiNET",
    "FinalMLP",
    "FinalNet",
    "FwFM",
    "MaskNet",
    "LR",
    "NFM",
    "ONN",
    "PNN",
    "AutoInt",
    "DeepCrossing",
    "DeepFM",
    "FiGNN",
    "MMoE",
    "WideDeep",
    "XDeepFM",
]
