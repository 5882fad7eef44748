"""Runs the interaction layers of other libraries on our kernels. No file here imports one of them."""

from ._accelerate import accelerate, restore

__all__ = ["accelerate", "restore"]
