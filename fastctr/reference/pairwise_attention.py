from torch import Tensor
from torch.nn import functional

from ._pairs import pair_indices


def pairwise_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The sum of a_p (x_i * x_j), with a = softmax over the pairs of projection . relu(W (x_i * x_j) + bias).

    [B,F,D], [A,D], [A], [A] and [B,P] to multiply a -> [B,D], and a with `return_weights`.
    """
    i, j = pair_indices(x.shape[1], x.device)
    products = x[:, i] * x[:, j]
    weights = (functional.linear(products, weight, bias).relu() @ projection).softmax(1)
    scaled = weights if scale is None else weights * scale
    pooled = (scaled[:, :, None] * products).sum(1).contiguous()
    return (pooled, weights) if return_weights else pooled
