from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, positive_sizes, require_positive, xavier_


class CINLayer(nn.Module):
    """One CIN layer: hidden [B,in_maps,D] and x [B,num_fields,D] -> [B,out_maps,D]."""

    def __init__(
        self,
        in_maps: int,
        num_fields: int,
        out_maps: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(self, in_maps=in_maps, num_fields=num_fields, out_maps=out_maps)
        self.in_maps, self.num_fields, self.out_maps = in_maps, num_fields, out_maps
        self.weight = parameter(out_maps, in_maps, num_fields, device=device, dtype=dtype)
        self.bias = parameter(out_maps, device=device, dtype=dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        xavier_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, hidden: Tensor, x: Tensor) -> Tensor:
        return ops.cin_layer(hidden, x, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_maps={self.in_maps}, num_fields={self.num_fields}, out_maps={self.out_maps}"
        return f"{sizes}, bias={self.bias is not None}"


class CIN(nn.Module):
    """xDeepFM's compressed interaction network: [B,num_fields,D] -> [B,out_features], as `ops.cin`."""

    def __init__(
        self,
        num_fields: int,
        layer_sizes: Sequence[int],
        bias: bool = False,
        activation: str | None = None,
        split_half: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = positive_sizes(self, "layer_sizes", layer_sizes)
        if split_half and any(size % 2 for size in sizes[:-1]):
            raise ValueError(f"CIN: with split_half, all layer_sizes but the last must be even, got {sizes}")
        if activation not in (None, "relu"):
            raise ValueError(f'CIN: activation must be None or "relu", got {activation!r}')
        require_positive(self, num_fields=num_fields)
        self.num_fields, self.layer_sizes = num_fields, sizes
        self.activation, self.split_half = activation, split_half

        onward = [size // 2 if split_half else size for size in sizes[:-1]]
        self.out_features = sum(onward) + sizes[-1]
        self.weights = nn.ParameterList(
            parameter(size, in_maps, num_fields, device=device, dtype=dtype)
            for size, in_maps in zip(sizes, [num_fields, *onward], strict=True)
        )
        self.biases = (
            nn.ParameterList(parameter(size, device=device, dtype=dtype) for size in sizes) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.weights:
            xavier_(weight)
        for bias in self.biases or ():
            nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Tensor:
        biases = None if self.biases is None else list(self.biases)
        return ops.cin(x, list(self.weights), biases, self.activation, self.split_half)

    def extra_repr(self) -> str:
        return (
            f"num_fields={self.num_fields}, layer_sizes={self.layer_sizes}, bias={self.biases is not None}, "
            f"activation={self.activation!r}, split_half={self.split_half}"
        )
