"""From a file to a served model, and training methods that work with any `torch.nn.Module`.

The functions that read files or model folders need the `train` extra, and import it when they are called.
"""

from ._cooperate import cooperate
from ._export import export
from ._lazy_adam import LazyAdam
from ._peers import ParallelPeers, SerialPeers
from ._recommend import Recommendation, recommend
from ._task import Trained
from ._train import train
from ._trained import evaluate, load, predict

__all__ = [
    "LazyAdam",
    "ParallelPeers",
    "Recommendation",
    "SerialPeers",
    "Trained",
    "cooperate",
    "evaluate",
    "export",
    "load",
    "predict",
    "recommend",
    "train",
]
