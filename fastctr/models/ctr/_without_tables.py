"""A CTR model whose embeddings are looked up elsewhere.

`logits` only hands `ids` on to the tables. So the looked-up tensors travel in the place of `ids`, and each
table gives way to a module that picks its own from them.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import require_tensor
from .._embedding import FieldEmbedding, LinearWeights
from .._field import Fields, as_fields
from ._model import CTRModel


class WithoutTables(nn.Module):
    """`model_class(fields, **options)` less its `FieldEmbedding` and the weights of its `LinearTerm`.

    The fields' sizes and slots make no difference, and no table of those sizes is ever allocated.

    Attributes:
        model: holds the other weights, under the names that they have in the ordinary model
        embed_dim: the width of `embeddings`, or None if the model takes none
        takes_weights: whether the model has a linear term
    """

    def __init__(self, model_class: type[CTRModel], fields: Fields, **options: Any) -> None:
        super().__init__()
        if not isinstance(model_class, type) or not issubclass(model_class, CTRModel):
            given = (
                model_class.__name__ if isinstance(model_class, type) else f"a {type(model_class).__name__}"
            )
            raise TypeError(f"WithoutTables: model_class must be a subclass of CTRModel, got {given}")
        self.model = model_class([replace(field, size=1) for field in as_fields(fields)], **options)
        if model_class.forward is not CTRModel.forward:
            raise self.model._error("WithoutTables needs a class that defines logits, and not forward")
        self.embed_dim: int | None = None
        self.takes_weights = False
        for name, module in list(self.model.named_modules(remove_duplicate=False)):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, self._stand_in(name, module))

    def forward(
        self, embeddings: Tensor | None, weights: Tensor | None = None, dense: Tensor | None = None
    ) -> Tensor:
        """The logits, [B].

        Args:
            embeddings: [B,F,embed_dim], each field's sum over its slots of value times embedding
            weights: [B,F], the same sum of the linear term's weights
            dense: [B,num_dense]
        """
        if not torch.jit.is_tracing():  # where sizes are tensors
            self._check(embeddings, weights, dense)
        looked_up: Any = _LookedUp(embeddings, weights)
        return self.model.logits(looked_up, None, dense)

    def _stand_in(self, name: str, table: nn.Module) -> nn.Module:
        if getattr(table, "fields", None) == self.model.fields:
            if type(table) is FieldEmbedding and self.embed_dim is None:
                self.embed_dim = table.embed_dim
                return _GivenEmbeddings(table.embed_dim)
            if type(table) is LinearWeights and not self.takes_weights:
                self.takes_weights = True
                return _GivenWeights()
        raise self.model._error(
            f"the table {name!r} cannot be looked up elsewhere. WithoutTables takes the place of one "
            "FieldEmbedding and one LinearTerm, each over all the fields"
        )

    def _check(self, embeddings: Tensor | None, weights: Tensor | None, dense: Tensor | None) -> None:
        model, count = self.model, len(self.model.fields)
        device, batch = model._offsets.starts.device, None
        for name, given, taken, shape in (
            ("embeddings", embeddings, self.embed_dim is not None, (count, self.embed_dim)),
            ("weights", weights, self.takes_weights, (count,)),
        ):
            if not taken:
                if given is not None:
                    raise model._error(f"{name} must be None, since the model has no such table")
                continue
            if given is not None:
                require_tensor(model, name, given, device)
            if given is None or given.shape[1:] != shape or (batch is not None and given.shape[0] != batch):
                wanted = ", ".join(map(str, ("B" if batch is None else batch, *shape)))
                raise model._error(
                    f"{name} must be [{wanted}], got {given if given is None else list(given.shape)}"
                )
            if not given.is_floating_point():
                raise model._error(f"{name} must be floating point, got {given.dtype}")
            batch = given.shape[0]
        if batch is not None:
            model._check_dense(dense, batch, device)


@dataclass
class _LookedUp:
    embeddings: Any
    weights: Any

    def __getitem__(self, key: object) -> Tensor:
        raise TypeError(_NO_IDS)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_NO_IDS)


_NO_IDS = "WithoutTables has no ids: logits may only hand them to its FieldEmbedding and its LinearTerm"


class _GivenEmbeddings(nn.Module):
    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.embed_dim = embed_dim

    def forward(self, looked_up: _LookedUp, values: None = None) -> Tensor:
        return looked_up.embeddings


class _GivenWeights(nn.Module):
    def forward(self, looked_up: _LookedUp, values: None = None) -> Tensor:
        return looked_up.weights.sum(1)
