"""From a file or a DataFrame to batches for the CTR models. It needs the `train` extra."""

from ._encoded import Batch, Encoded
from ._encoder import Encoder
from ._features import Features
from ._read import read
from ._table import Table

__all__ = ["Batch", "Encoded", "Encoder", "Features", "Table", "read"]
