"""From a file to a served model, and training methods that work with any `torch.nn.Module`.

The functions that read files or model folders need the `train` extra, and import it when they are called.
"""

from ._commands.evaluate import evaluate
from ._commands.export import export
from ._commands.load import load
from ._commands.predict import predict
from ._commands.recommend import recommend
from ._commands.train import Results, train
from ._engine.lazy_adam import LazyAdam
from ._engine.trained import Trained
from ._engine.types import Recommendation
from ._pcrec.merge import cooperate
from ._pcrec.peers import ParallelPeers, SerialPeers

__all__ = [
    "LazyAdam",
    "ParallelPeers",
    "Recommendation",
    "Results",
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
