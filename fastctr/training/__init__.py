"""From a file to a served model, and training methods that work with any `torch.nn.Module`.

The functions that read files or model folders need the `train` extra, and import it when they are called.
"""

from ._cooperate import cooperate
from ._export import export
from ._peers import ParallelPeers, SerialPeers
from ._task import Trained
from ._train import train
from ._trained import evaluate, load, predict

__all__ = [
    "ParallelPeers",
    "SerialPeers",
    "Trained",
    "cooperate",
    "evaluate",
    "export",
    "load",
    "predict",
    "train",
]
