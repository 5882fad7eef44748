from collections.abc import Sequence

from torch import Tensor, nn

from .._attention import SelfAttention
from .._checks import require_sizes
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, checked_sizes, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class AutoInt(CTRModel):
    """AutoInt (Song et al., 2019): z = head(flat(E)) after layers of E <- ReLU(self-attention(E) + E W_res).

    Args:
        scaled: whether q k^T is divided by the root of `head_dim`. The paper's is not.
        hidden: if it has sizes, mlp_head(MLP([flat(E); dense])) of the first E is added to z
    """

    recipe = Recipe(table_rate=0.03, options={"init_std": 0.03, "attention_layers": 2, "head_dim": 8})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 16,
        attention_layers: int = 3,
        num_heads: int = 2,
        head_dim: int = 32,
        scaled: bool = True,
        hidden: Sequence[int] = (),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        require_sizes(self, attention_layers=attention_layers, num_heads=num_heads, head_dim=head_dim)
        if not checked_sizes(hidden) and (num_dense or dropout or batch_norm):
            raise self._error("num_dense, dropout and batch_norm need the MLP: give hidden one or more sizes")
        count, width = len(self.fields), num_heads * head_dim
        scale = None if scaled else 1.0
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.attention = nn.Sequential(
            *(
                SelfAttention(width if n else embed_dim, num_heads, head_dim, residual=True, scale=scale)
                for n in range(attention_layers)
            )
        )
        self.head = linear(count * width, 1)
        self.mlp = MLP(count * embed_dim + num_dense, hidden, dropout=dropout, batch_norm=batch_norm)
        self.mlp_head = linear(self.mlp.out_features, 1, bias=False) if hidden else None

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        z = self.head(self.attention(e).flatten(1))
        if self.mlp_head is not None:
            z = z + self.mlp_head(self.mlp(with_dense(e, dense)))
        return z.squeeze(1)
