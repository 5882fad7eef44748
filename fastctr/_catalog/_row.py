"""What the catalog says of an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import ops, reference

Config = dict[str, Any]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Row:
    """One op. A config holds the keywords of `inputs` and `flops`: `batch`, other sizes, and options.

    The rivals have the op's signature. The tests fill in the sizes that one of their shapes leaves out.
    """

    name: str
    models: str  # that it serves, for the chart
    inputs: Callable[..., dict[str, Any]]  # the op's keyword arguments, drawn in float32 on the CPU
    flops: Callable[..., float]  # the least operations of forward plus backward
    usual: Function  # the form that CTR libraries ship
    tuned: Function | None  # the fastest plain PyTorch that we know
    configs: Sequence[Config]  # what `fastctr bench` times; the first is the headline
    options: Sequence[Config] = ({},)  # the settings that tests cover, each laid over their own sizes
    kinked: Callable[[Config], bool] = lambda config: False  # has a ReLU, so rounding can flip a gradient
    edges: Sequence[Config] = ()  # shapes that reach the variants of its kernels, beyond those of every op
    long_sums: Sequence[Config] = ()  # shapes whose sums lose digits unless they are taken in blocks
    cuda_kernels: Sequence[Config] = ()  # small shapes that between them launch each of its CUDA kernels

    @property
    def op(self) -> Function:
        return getattr(ops, self.name)

    @property
    def reference(self) -> Function:
        return getattr(reference, self.name)


def at(batch: int, fields: int, dim: int, **more: Any) -> Config:
    return {"batch": batch, "fields": fields, "dim": dim, **more}


# For `cuda_kernels`: the sizes by which the CUDA helpers that several ops share choose a kernel.
FIELD_WALKS = [{"fields": fields, "dim": dim} for fields in (5, 17) for dim in (8, 6, 3)]
FIELD_TILES = [{"fields": fields, "dim": 6} for fields in (5, 17, 33, 49)]
ODD_DIM = {"dim": 3}  # takes an op's general kernels
