"""Ready-made models, assembled from `fastctr.nn`."""

from . import blocks as blocks
from .ctr import (
    AFM,
    DCN,
    DIN,
    DNN,
    FFM,
    FM,
    LR,
    NFM,
    ONN,
    PNN,
    AutoInt,
    DeepCrossing,
    DeepFM,
    FiGNN,
    WideDeep,
    XDeepFM,
)
from .matching import GMF, LRML, MLP, NNCF, ONCF, ConvNCF, NeuMF, TransRec

__all__ = [
    "AFM",
    "DCN",
    "DIN",
    "DNN",
    "FFM",
    "FM",
    "GMF",
    "LR",
    "LRML",
    "MLP",
    "NFM",
    "NNCF",
    "ONCF",
    "ONN",
    "PNN",
    "AutoInt",
    "ConvNCF",
    "DeepCrossing",
    "DeepFM",
    "FiGNN",
    "NeuMF",
    "TransRec",
    "WideDeep",
    "XDeepFM",
]
