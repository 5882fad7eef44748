"""Training methods that work with any `torch.nn.Module`."""

from ._cooperate import cooperate
from ._peers import ParallelPeers, SerialPeers

__all__ = ["ParallelPeers", "SerialPeers", "cooperate"]
