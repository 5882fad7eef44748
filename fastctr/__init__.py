"""Fused kernels for the feature interactions of click-through-rate and recommender models."""

from . import _startup  # noqa: F401  (before torch)

# isort: split
from . import models, nn, ops, reference
from ._library import build_info
from .integrations import accelerate, restore
from .models._field import Field
from .ops._dispatch import use_reference

__version__ = "0.1.0"
__all__ = [
    "Field",
    "accelerate",
    "build_info",
    "models",
    "nn",
    "ops",
    "reference",
    "restore",
    "use_reference",
]
