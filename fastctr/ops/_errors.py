"""Gives an error from C++ the Python type that the manual promises, going by its words.

The stable ABI cannot throw torch's own errors. And under torch 2.16, every standard C++ exception
arrives as a plain RuntimeError.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def raise_with_its_type(error: Exception, kernel: object, tensors: Sequence[Tensor]) -> None:
    """Returns if the error has its type already, or is none of the kernel's own."""
    if type(error) not in (MemoryError, RuntimeError):
        return
    message = str(error)
    if type(error) is MemoryError or "out of memory" in message or message == "std::bad_alloc":
        if tensors[0].is_cuda and not torch.cuda.is_current_stream_capturing():
            # An earlier fault fails allocations too: this raises it.
            torch.cuda.synchronize(tensors[0].device)
        raise torch.OutOfMemoryError(message) from None
    # A kernel's own refusal starts with its op's name.
    op, found, complaint = message.partition(": ")
    if found and str(kernel).startswith(f"fastctr.{op}"):
        raise (IndexError if " must be in [0, " in complaint else ValueError)(message) from None
