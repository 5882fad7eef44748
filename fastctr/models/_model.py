"""What the CTR and the matching models share."""

from collections.abc import Iterator

from torch import nn

from ._embedding import Table
from ._indices import WithIndices


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_indices_follow_the_tables)

    def embedding_parameters(self) -> Iterator[nn.Parameter]:
        """The tables that ids index, linear weights included. `sparse` applies to just these."""
        for module in self.modules():
            if isinstance(module, Table):
                yield module.get_parameter("weight")

    def _error(self, message: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {message}")


def _indices_follow_the_tables(model: Model, _: object) -> None:
    """`load_state_dict(assign=True)` takes only the saved tensors off the meta device."""
    device = next(model.embedding_parameters()).device
    for module in model.modules():
        if isinstance(module, WithIndices):
            module._leave_meta(device)
