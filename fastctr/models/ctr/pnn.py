from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...nn import FactorizedInner, OuterProjection, PairwiseBilinear, PairwiseInner
from .._checks import require_choice
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, checked_sizes, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class PNN(CTRModel):
    """Product-based neural network (Qu et al., 2016): an MLP whose first layer is ReLU(l_z + l_p + b).

    l_z is linear in [flat(E); dense]. Both signals are hidden[0] wide.

    Args:
        product: l_p. "inner" is linear in the <e_i, e_j>, and "kernel" in the e_i^T K_ij e_j. "factorized" is
            ||sum of theta_i e_i||^2, and "outer" is s^T W s with s = sum of e_i.
            "inner+outer" adds those two signals.
        kernel: K_ij of the "kernel" product is "full", "diagonal" or "scalar"
        combine: "add", or "concat" to feed [l_z; l_p] to the MLP instead
    """

    recipe = Recipe(table_rate=0.01, rate=5e-4)

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        product: str = "inner",
        kernel: str = "full",
        combine: str = "add",
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.5,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense, min_fields=2)
        require_choice(self, "product", product, ("inner", "factorized", "outer", "kernel", "inner+outer"))
        require_choice(self, "kernel", kernel, ("full", "diagonal", "scalar"))
        require_choice(self, "combine", combine, ("add", "concat"))
        if kernel != "full" and product != "kernel":
            raise self._error(f'kernel={kernel!r} needs product="kernel", got {product!r}')
        if not checked_sizes(hidden):
            raise self._error("hidden must have at least one size, got none")
        count, width = len(self.fields), hidden[0]
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        flat = count * embed_dim + num_dense
        self.products = nn.ModuleDict(
            {name: _signal(name, count, embed_dim, kernel, width) for name in product.split("+")}
        )
        self.linear_signal = linear(flat, width, bias=False) if combine == "concat" else None
        self.mlp = MLP(
            flat if combine == "add" else 2 * width, hidden, dropout=dropout, batch_norm=batch_norm
        )
        self.head = linear(self.mlp.out_features, 1)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        x = with_dense(e, dense)
        first, *others = [product(e) for product in self.products.values()]
        l_p = sum(others, first)
        if self.linear_signal is None:
            x = self.mlp(x, added=l_p)
        else:
            x = self.mlp(torch.cat([self.linear_signal(x), l_p], dim=1))
        return self.head(x).squeeze(1)


def _signal(product: str, num_fields: int, embed_dim: int, kernel: str, width: int) -> nn.Module:
    """E -> l_p."""
    if product == "factorized":
        return FactorizedInner(num_fields, width)
    if product == "outer":
        return OuterProjection(embed_dim, width)
    pairs = PairwiseInner() if product == "inner" else PairwiseBilinear(num_fields, embed_dim, kernel)
    projection = linear(num_fields * (num_fields - 1) // 2, width, bias=False)
    return nn.Sequential(OrderedDict(pairs=pairs, projection=projection))
