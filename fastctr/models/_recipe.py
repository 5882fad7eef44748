"""How `fastctr train` trains a model where its config does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """
    Args:
        table_rate: Adagrad's, for the embedding tables of a CTR model
        rate: Adam's, for the other weights
        options: the class's arguments that differ from its defaults, which are its paper's
    """

    table_rate: float = 0.02
    rate: float = 1e-3
    options: Mapping[str, Any] = field(default_factory=dict)
