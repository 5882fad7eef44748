"""Fused kernels for the feature interactions of click-through-rate and recommender models."""

from . import nn, ops, reference
from ._library import build_info
from .ops._dispatch import use_reference

__version__ = "0.1.0"
__all__ = ["build_info", "nn", "ops", "reference", "use_reference"]
