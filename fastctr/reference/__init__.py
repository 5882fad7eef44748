"""Each op in plain PyTorch, with the signature it has in `fastctr.ops`.

These define the right answers. They also serve second-order gradients, forward mode, `torch.func`, ONNX
export and devices that have no kernel.
"""

from .bi_interaction import bi_interaction
from .cin import cin, cin_layer
from .outer_projection import outer_projection
from .pairwise_inner import pairwise_inner

__all__ = ["bi_interaction", "cin", "cin_layer", "outer_projection", "pairwise_inner"]
