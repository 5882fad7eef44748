"""The multi-layer perceptron of every model that has one."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from ..nn._layer import require_rates
from ._checks import is_size, require_sizes


def linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    """An `nn.Linear` with Xavier weights and a zero bias."""
    layer = nn.Linear(in_features, out_features, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def checked_sizes(hidden: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(hidden, Sequence) or not all(map(is_size, hidden)):
        raise ValueError(f"hidden must be a sequence of positive sizes, got {hidden!r}")
    return tuple(map(int, hidden))


class BatchNorm(nn.BatchNorm1d):
    """Batch norm over [B,N] that also trains on one sample, which it normalises by the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.shape[0] <= 1:
            return functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, training=False, eps=self.eps
            )
        return super().forward(x)


class _Layer(nn.Module):
    def __init__(
        self, in_features: int, out_features: int, dropout: float, batch_norm: bool, norm_after_relu: bool
    ) -> None:
        super().__init__()
        self.norm_after_relu = norm_after_relu
        # Batch norm would subtract a bias that came just before it.
        self.linear = linear(in_features, out_features, bias=norm_after_relu or not batch_norm)
        self.norm = BatchNorm(out_features) if batch_norm else None
        self.dropout = nn.Dropout(dropout) if dropout else None

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        x = self.linear(x) if added is None else self.linear(x) + added
        if self.norm is None:
            x = x.relu()
        else:
            x = self.norm(x.relu()) if self.norm_after_relu else self.norm(x).relu()
        return x if self.dropout is None else self.dropout(x)


class MLP(nn.Module):
    """Linear, batch norm, ReLU and dropout for each size in `hidden`: [B,in_features] -> [B,out_features].

    It has no head, and with no sizes it is the identity. `norm_after_relu` swaps the middle two steps.
    """

    def __init__(
        self,
        in_features: int,
        hidden: Sequence[int],
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        norm_after_relu: bool = False,
    ) -> None:
        super().__init__()
        require_sizes(self, in_features=in_features)
        require_rates(self, dropout=dropout)
        sizes = (in_features, *checked_sizes(hidden))
        self.in_features, self.out_features = in_features, sizes[-1]
        self.layers = nn.ModuleList(
            _Layer(sizes[n], sizes[n + 1], dropout, batch_norm, norm_after_relu) for n in range(len(hidden))
        )

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        """`added`, [B,hidden[0]], joins the output of the first Linear."""
        for layer in self.layers:
            x, added = layer(x, added), None
        return x
