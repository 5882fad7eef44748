"""Torch's TF32 settings, which the stable ABI cannot read. Only the CUDA kernels act on them."""

import torch


def matmul_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def conv_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


# What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler.
for _setting in (matmul_tf32, conv_tf32):
    _setting._dynamo_marked_constant = True  # type: ignore[attr-defined]
