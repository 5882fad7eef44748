import torch
from torch import Tensor


def pair_indices(fields: int, device: torch.device, diagonal: bool = False) -> tuple[Tensor, Tensor]:
    """`torch.triu_indices`, from operators that ONNX has."""
    offset = 0 if diagonal else 1
    rows = torch.arange(fields, device=device)
    starts = rows * (fields - offset) - rows * (rows - 1) // 2
    pairs = torch.arange(fields * (fields + 1 - 2 * offset) // 2, device=device)
    i = (pairs[:, None] >= starts).sum(1) - 1
    return i, pairs - starts[i] + i + offset
