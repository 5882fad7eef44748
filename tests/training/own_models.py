"""Classes such as users write: of our blocks, and of plain PyTorch."""

from itertools import accumulate

import torch
from torch import nn

from fastctr.models.blocks import MLP, CTRModel, FieldEmbedding, LinearTerm, Recipe
from fastctr.ops import pairwise_inner


class OfBlocks(CTRModel):
    recipe = Recipe(rate=0.01, options={"embed_dim": 4})

    def __init__(self, fields, embed_dim: int = 8, hidden: tuple[int, ...] = (8,), num_dense: int = 0):
        super().__init__(fields, num_dense)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=0.1)
        self.linear = LinearTerm(self.fields)
        pairs = len(self.fields) * (len(self.fields) - 1) // 2
        self.mlp = MLP(pairs + num_dense, (8,) + hidden)  # noqa: RUF005  (only a tuple can be added)
        self.head = nn.Linear(self.mlp.out_features, 1)

    def logits(self, ids, values, dense):
        x = pairwise_inner(self.embedding(ids, values))
        x = x if dense is None else torch.cat([x, dense], 1)
        return self.linear(ids, values) + self.head(self.mlp(x)).squeeze(1)


class Distilling(OfBlocks):
    """Only its own loss reaches the weights of its pupil."""

    def __init__(self, fields, embed_dim: int = 8):
        super().__init__(fields, embed_dim)
        self.pupil = nn.Linear(len(self.fields) * embed_dim, 1)

    def pupil_logits(self, ids, values):
        return self.pupil(self.embedding(ids, values).flatten(1).detach())

    def loss_with(self, criterion, ids, values=None, dense=None):
        logits = self(ids, values, dense)
        return criterion(logits) + criterion(self.pupil_logits(ids, values), teacher=logits)


class Plain(nn.Module):
    """Its first layer depends on the slots. It saves its offsets, ties two layers and never uses a third."""

    def __init__(self, fields, width=4, activation=nn.ReLU):
        super().__init__()
        starts = accumulate((field.size for field in fields), initial=0)
        offsets = [start for field, start in zip(fields, starts, strict=False) for _ in range(field.slots)]
        self.register_buffer("offsets", torch.tensor(offsets))
        self.table = nn.Embedding(sum(field.size for field in fields), width)
        shared = nn.Linear(16, 16)
        self.layers = nn.Sequential(nn.Linear(len(offsets) * width, 16), activation(), shared, activation())
        self.same, self.unused, self.last = shared, nn.Linear(2, 2), nn.Linear(16, 1)

    def forward(self, ids, values, dense):
        e = self.table(ids + self.offsets)
        return self.last(self.layers((e if values is None else e * values[..., None]).flatten(1)))[:, 0]


class TableForEachField(nn.Module):
    """It has no bias."""

    def __init__(self, fields, **options):
        super().__init__()
        self.slots = [field.slots for field in fields]
        self.tables = nn.ModuleList(nn.Embedding(field.size, options.get("width", 2)) for field in fields)

    def forward(self, ids, values=None, dense=None):
        parts = zip(self.tables, ids.split(self.slots, 1), strict=True)
        return sum(table(own).mean((1, 2)) for table, own in parts)
