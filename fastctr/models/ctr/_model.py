"""What all CTR models share: the call, its checks, and access to the tables."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._checks import require_sizes, require_tensor
from .._embedding import FieldEmbedding, FieldTable, LinearTerm, LinearWeights
from .._field import Fields, as_fields, position, row_counts
from .._model import Model
from .._offsets import FieldOffsets, first_rows
from .._recipe import Recipe
from ._criterion import Criterion


class CTRModel(Model):
    """The base of a CTR model. A subclass builds its layers from `self.fields`, and defines `logits`.

    Args:
        fields: `Field`s, or bare sizes
        num_dense: the width of `dense`
        min_fields: the fewest fields that the model can work with

    Attributes:
        recipe: how `train` trains the class where the config does not say
        num_labels: how many labels it predicts. A class for any number takes it as an argument instead.
        nested_labels: each label can be 1 only where the one before it is, and `train` refuses other rows
    """

    recipe: ClassVar[Recipe] = Recipe()
    num_labels: int = 1
    nested_labels: ClassVar[bool] = False
    _starts_from_fm: ClassVar[bool] = True  # whether pre-training can give it anything

    def __init__(self, fields: Fields, num_dense: int = 0, min_fields: int = 1) -> None:
        super().__init__()
        require_sizes(self, 0, num_dense=num_dense)
        self.fields, self.num_dense = as_fields(fields), int(num_dense)
        if len(self.fields) < min_fields:
            raise self._error(f"fields must number at least {min_fields}, got {len(self.fields)}")
        self._offsets = FieldOffsets(self.fields)

    def forward(self, ids: Tensor, values: Tensor | None = None, dense: Tensor | None = None) -> Tensor:
        """The logits: [B], or from a model of several labels, [B,num_labels].

        Args:
            ids: [B,slots], int32 or int64, each counted from 0 within its field
            values: [B,slots], scales each id's embedding and weight: a number, 1/n for a mean, 0 for padding
            dense: [B,num_dense], joins the input of the MLP
        """
        return self.logits(self._checked_ids(ids, values, dense), values, dense)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        """What `forward` gives, from the inputs that it has checked. `ids` is int64."""
        raise NotImplementedError(f"{type(self).__name__} must define logits(ids, values, dense), or forward")

    def loss_with(
        self, criterion: Criterion, ids: Tensor, values: Tensor | None = None, dense: Tensor | None = None
    ) -> Tensor:
        """The scalar that `train` lowers on a batch. Override it to give a model a loss of its own.

        `criterion` holds the batch's labels and weights. Every term should go through it, so that it is
        weighted. Validation and scoring use `forward` alone.
        """
        return criterion(self(ids, values, dense))

    @torch.no_grad()
    def init_from_fm(self, fm: "CTRModel") -> None:
        """Copy a trained FM's vectors, and its linear term if this model has one.

        The fields and `embed_dim` must agree. A field-aware table gets an id's vector for every partner.
        """
        embedding, linear = getattr(fm, "embedding", None), getattr(fm, "linear", None)
        if not isinstance(embedding, FieldEmbedding) or not isinstance(linear, LinearTerm):
            raise TypeError(f"{type(self).__name__}: fm must be a fastctr.models.FM, got {type(fm).__name__}")
        if len(fm.fields) != len(self.fields):
            raise self._error(f"the FM must have {len(self.fields)} fields, got {len(fm.fields)}")
        for ours, theirs in zip(self.fields, fm.fields, strict=True):
            if replace(ours, slots=theirs.slots) != theirs:
                raise self._error(f"the FM must have {ours}, got {theirs} in its place")
        for table in self._vector_tables():
            if table.shape[2] != embedding.embed_dim:
                raise self._error(f"the FM must have embed_dim={table.shape[2]}, got {embedding.embed_dim}")
            table.copy_(embedding.weight.unsqueeze(1))
        if isinstance(getattr(self, "linear", None), LinearTerm):
            self.get_submodule("linear").load_state_dict(linear.state_dict())

    @torch.no_grad()
    def init_from_vectors(self, field: str | int, vectors: Any) -> None:
        """Start one field's embeddings from outside vectors: a tensor or an array, [size,embed_dim]."""
        n, vectors, tables = position(self.fields, field), torch.as_tensor(vectors), self._vector_tables()
        if not tables:
            raise self._error("there are no embeddings to start")
        name, shape = self.fields[n].name, [self.fields[n].size, tables[0].shape[2]]
        if list(vectors.shape) != shape:
            raise self._error(f"vectors of field {name!r} must be {shape}, got {list(vectors.shape)}")
        for table in tables:
            table.narrow(0, first_rows(self.fields)[n], shape[0]).copy_(vectors.unsqueeze(1))

    def extra_repr(self) -> str:
        dense = f", num_dense={self.num_dense}" if self.num_dense else ""
        return f"fields=[{self._offsets.layout}]{dense}"

    def _vector_tables(self) -> list[Tensor]:
        """Each table of embeddings, viewed as [ids, vectors of one id, embed_dim]."""
        tables = [m for m in self.modules() if isinstance(m, FieldTable) and not isinstance(m, LinearWeights)]
        sizes = row_counts(self.fields)
        for table in tables:
            if table.sizes != sizes:
                raise self._error(f"each table must hold all the fields, got one of {table._offsets.layout}")
        return [table.weight.view(table.num_embeddings, -1, table.embed_dim) for table in tables]

    def _checked_ids(self, ids: Tensor, values: Tensor | None, dense: Tensor | None = None) -> Tensor:
        self._offsets.check_layout(self, ids, values)
        if not torch.jit.is_tracing():  # where sizes are tensors
            self._check_dense(dense, ids.shape[0], ids.device)
        if not torch.compiler.is_compiling() and not self._has_table_of_all_fields():
            self._offsets.check_range(ids)
        return ids.long()

    def _has_table_of_all_fields(self) -> bool:
        """Such a table checks the range of every id itself."""
        for module in self.children():
            table = module.table if isinstance(module, LinearTerm) else module
            if isinstance(table, FieldTable) and table.fields == self.fields:
                return True
        return False

    def _check_dense(self, dense: Tensor | None, batch: int, device: torch.device) -> None:
        if dense is None:
            if self.num_dense:
                raise self._error(f"dense must be [B, {self.num_dense}], got None")
            return
        require_tensor(self, "dense", dense, device)
        if dense.shape != (batch, self.num_dense):
            if not self.num_dense:
                raise self._error("dense needs a model with an MLP, built with num_dense")
            raise self._error(f"dense must be [{batch}, {self.num_dense}], got {list(dense.shape)}")


def with_dense(x: Tensor, dense: Tensor | None) -> Tensor:
    """[flat(x); dense]."""
    x = x.flatten(1)
    return x if dense is None else torch.cat([x, dense.to(x.dtype)], dim=1)
