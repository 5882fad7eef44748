"""Click-through-rate models: `model(ids, values=None, dense=None)` gives the logits, [B]."""

from .afm import AFM
from .autoint import AutoInt
from .dcn import DCN
from .dcnv2 import DCNv2
from .deep_crossing import DeepCrossing
from .deepfm import DeepFM
from .din import DIN
from .dlrm import DLRM
from .dnn import DNN
from .esmm import ESMM
from .ffm import FFM
from .fibinet import FiBiNET
from .fignn import FiGNN
from .final_mlp import FinalMLP
from .final_net import FinalNet
from .fm import FM
from .fwfm import FwFM
from .lr import LR
from .masknet import MaskNet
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
    "DLRM",
    "DNN",
    "ESMM",
    "FFM",
    "FM",
    "LR",
    "NFM",
    "ONN",
    "PNN",
    "AutoInt",
    "DCNv2",
    "DeepCrossing",
    "DeepFM",
    "FiBiNET",
    "FiGNN",
    "FinalMLP",
    "FinalNet",
    "FwFM",
    "MMoE",
    "MaskNet",
    "WideDeep",
    "XDeepFM",
]
