"""What the CTR and the matching models share."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ._indices import indices_follow_the_weights


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(indices_follow_the_weights)

    def embedding_parameters(self) -> Iterator[nn.Parameter]:
        """The tables that ids index, linear weights included. `sparse` applies to just these."""
        tables = [module for module in self.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        yield from dict.fromkeys(
            table.get_parameter("weight") for table in tables
        )  # a tied weight comes once

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {message}")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, after which each module has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
