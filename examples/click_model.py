"""A plain PyTorch click model on fastctr's four layers, trained once fused and once on the reference.

train_csv.py and train_synthetic.py bring the data.
"""

import copy
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import fastctr

Split = tuple[Tensor, Tensor]  # ids [N,F], each counted from 0 within its field, and labels [N]


class ClickModel(nn.Module):
    """An embedding for each field, four kinds of interaction between them, and an MLP over it all."""

    def __init__(self, field_sizes: list[int], dim: int = 16) -> None:
        super().__init__()
        fields = len(field_sizes)
        self.offsets = nn.Buffer(torch.tensor([0, *field_sizes[:-1]]).cumsum(0))
        self.embedding = nn.Embedding(sum(field_sizes), dim)
        nn.init.normal_(self.embedding.weight, std=0.05)

        self.bi = fastctr.nn.BiInteraction()  # NFM: [B,dim]
        self.inner = fastctr.nn.PairwiseInner()  # DLRM and PNN: [B,pairs]
        self.outer = fastctr.nn.OuterProjection(dim, out_features=32)  # PNN: [B,32]
        self.cin = fastctr.nn.CIN(fields, layer_sizes=(32, 32))  # xDeepFM: [B,64]

        width = dim + fields * (fields - 1) // 2 + self.outer.out_features + self.cin.out_features
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids + self.offsets)  # [B,fields,dim]
        features = torch.cat([self.bi(x), self.inner(x), self.outer(x), self.cin(x)], dim=1)
        return self.mlp(features).squeeze(1)


@dataclass
class Run:
    losses: list[float]  # the mean training loss of each epoch
    best_epoch: int  # by AUC on the validation split
    test_auc: float  # of the model as it was after that epoch
    seconds: float  # of the training steps


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive scores above a negative, a tie counting half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    wins = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
    return wins.sum().item() / (2 * len(positives) * len(negatives))


@torch.no_grad()
def evaluate(model: nn.Module, split: Split) -> float:
    ids, labels = split
    return auc(torch.cat([model(batch) for batch in ids.split(1024)]), labels)


def train(name: str, field_sizes: list[int], splits: list[Split], epochs: int, seed: int) -> Run:
    (ids, labels), valid, test = splits
    torch.manual_seed(seed)
    model = ClickModel(field_sizes)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses, seconds, best_auc = [], 0.0, -1.0
    for epoch in range(1, epochs + 1):
        start, total = time.perf_counter(), 0.0
        for rows in torch.randperm(len(ids)).split(256):
            loss = nn.functional.binary_cross_entropy_with_logits(model(ids[rows]), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(rows)
        seconds += time.perf_counter() - start
        losses.append(total / len(ids))

        valid_auc = evaluate(model, valid)
        print(
            f"{name:<9}  epoch {epoch:>2}  loss {losses[-1]:.5f}  validation AUC {valid_auc:.4f}", flush=True
        )
        if valid_auc > best_auc:
            best_auc, best_epoch, best_model = valid_auc, epoch, copy.deepcopy(model)
    return Run(losses, best_epoch, evaluate(best_model, test), seconds)


def split_rows(ids: Tensor, labels: Tensor, seed: int) -> list[Split]:
    """Training, validation and test rows, 8:1:1 at random."""
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))
    splits = [
        (ids[rows], labels[rows]) for rows in order.tensor_split([len(ids) * 8 // 10, len(ids) * 9 // 10])
    ]
    for name, (_, part) in zip(("training", "validation", "test"), splits, strict=True):
        if len(part.unique()) < 2:
            raise ValueError(
                f"the {name} split ({len(part)} rows) needs both labels, 0 and 1: give more rows of each"
            )
    return splits


def compare(field_sizes: list[int], splits: list[Split], epochs: int, seed: int) -> tuple[Run, Run]:
    """Trains the same model from the same seed on the kernels and on the reference, and prints both."""
    fused = train("fused", field_sizes, splits, epochs, seed)
    with fastctr.use_reference():
        reference = train("reference", field_sizes, splits, epochs, seed)

    print(f"\n{'':<9}  last loss  best epoch  test AUC  training time")
    for name, run in (("fused", fused), ("reference", reference)):
        print(f"{name:<9}  {run.losses[-1]:9.5f}{run.best_epoch:12}{run.test_auc:10.4f}{run.seconds:13.2f} s")
    gap = max(abs(a - b) for a, b in zip(fused.losses, reference.losses, strict=True))
    speed = reference.seconds / fused.seconds
    print(f"The loss curves differ by at most {gap:.0e}. Fused, the whole model trains {speed:.1f}x as fast.")
    return fused, reference
