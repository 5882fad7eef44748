"""Train a click model on a synthetic click log, fused and on the reference. `make demo` runs this."""

import torch
from click_model import auc, compare, split_rows
from torch import Tensor

FIELDS, VALUES, PLANTED = 26, 8, 6


def click_log(rows: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, clicks and their true logits. A click depends on a few pairs of fields, and on no field alone."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VALUES, (rows, FIELDS), generator=generator)
    tastes = torch.randn(FIELDS, VALUES, 2, generator=generator)
    tastes = (tastes - tastes.mean(1, keepdim=True))[torch.arange(FIELDS), ids]
    left, right = torch.randperm(FIELDS, generator=generator)[: 2 * PLANTED].chunk(2)
    logits = 0.8 * (tastes[:, left] * tastes[:, right]).sum((1, 2)) - 1
    return ids, torch.bernoulli(logits.sigmoid(), generator=generator), logits


def main(rows: int = 20_000, epochs: int = 3, seed: int = 0) -> None:
    ids, clicks, logits = click_log(rows, seed)
    print(f"A synthetic click log: {rows:,} seeded rows, {FIELDS} fields, {PLANTED} planted interactions.")
    print(f"The rule that made it scores AUC {auc(logits, clicks):.4f}.\n")
    compare([VALUES] * FIELDS, split_rows(ids, clicks, seed), epochs, seed)


if __name__ == "__main__":
    main()
