"""Encoding a few rows in memory, where the cost of each call to Arrow or NumPy outweighs that of its work.

So the cells of all columns go through the rules of the general route together.
"""

from .request import Requests

__all__ = ["Requests"]
