import pytest
import torch
import train_synthetic
from click_model import auc, compare, split_rows

from fastctr.ops._dispatch import FusedOp


def test_auc_counts_a_tie_as_half():
    assert auc(torch.tensor([0.1, 0.4, 0.4, 0.8]), torch.tensor([0.0, 0.0, 1.0, 1.0])) == 3.5 / 4


def test_the_splits_share_no_row():
    splits = split_rows(torch.arange(200)[:, None], torch.arange(200.0) % 2, seed=0)
    assert [len(ids) for ids, _ in splits] == [160, 20, 20]
    assert torch.cat([ids for ids, _ in splits]).flatten().sort().values.tolist() == list(range(200))


def test_kernels_and_reference_learn_an_interaction_alike(monkeypatch):
    on_kernels, run_kernel = [], FusedOp._run_kernel
    monkeypatch.setattr(
        FusedOp, "_run_kernel", lambda op, *rest: on_kernels.append(op) or run_kernel(op, *rest)
    )
    ids = torch.randint(2, (1200, 4))
    splits = split_rows(ids, (ids[:, 0] == ids[:, 1]).float(), seed=0)
    fused, reference = compare([2] * 4, splits, epochs=10, seed=0)
    assert fused.losses == pytest.approx(reference.losses, rel=1e-3)
    assert fused.losses[-1] < 0.8 * fused.losses[0]
    assert min(fused.test_auc, reference.test_auc) > 0.95
    assert len(set(on_kernels)) == 4
    assert len(on_kernels) == 4 * (10 * (4 + 1) + 1)  # four layers, in the batches of the fused run alone


def test_the_demo_is_seeded_and_says_that_it_is_synthetic(capsys):
    assert all(map(torch.equal, train_synthetic.click_log(50, seed=1), train_synthetic.click_log(50, seed=1)))
    train_synthetic.main(rows=200, epochs=1)
    text = capsys.readouterr().out
    assert "synthetic" in text
    assert "The loss curves differ by at most" in text
