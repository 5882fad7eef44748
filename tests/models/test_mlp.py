"""The MLP's fused layers against its modules called one by one."""

import copy

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from fastctr.models.blocks import MLP

pytestmark = pytest.mark.cpu_only


def seeded(mlp, x):
    torch.manual_seed(3)
    return mlp(x)


def is_fused(mlp, x):
    return type(seeded(mlp, x).grad_fn).__name__.startswith("NormReluDropout")


def test_results_gradients_and_running_statistics_are_those_of_the_modules():
    fused = MLP(5, [19, 7], dropout=0.3, batch_norm=True)
    plain, x = copy.deepcopy(fused), torch.randn(3, 30, 5)
    for layer in plain.layers:
        layer.norm.register_forward_hook(lambda *_: None)
    assert [is_fused(mlp, x[0]) for mlp in (fused, plain)] == [True, False]
    for batch in x:
        results = [seeded(mlp, batch) for mlp in (fused, plain)]
        torch.testing.assert_close(*results)
        sum(result.square().mean() for result in results).backward()
    torch.testing.assert_close([p.grad for p in fused.parameters()], [p.grad for p in plain.parameters()])
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.norm.eval(),
        lambda layer: layer.dropout.eval(),
        lambda layer: setattr(layer.norm, "momentum", None),
        lambda layer: setattr(layer, "norm", nn.LayerNorm(4)),
        lambda layer: setattr(layer.dropout, "p", 1.0),
        lambda layer: layer.dropout.register_forward_pre_hook(lambda *_: None),
    ],
)
def test_a_module_that_was_changed_is_called(change):
    mlp, x = MLP(3, [4], dropout=0.5, batch_norm=True), torch.randn(6, 3)
    assert is_fused(mlp, x)
    change(mlp.layers[0])
    assert not is_fused(mlp, x)


def test_dropout_follows_torchs_seed_and_survives_checkpointing():
    mlp, x, gradients = MLP(3, [40], dropout=0.5), torch.randn(6, 3, requires_grad=True), []
    for run in (mlp, lambda x: torch.utils.checkpoint.checkpoint(mlp, x, use_reentrant=False)):
        torch.manual_seed(3)
        gradients += torch.autograd.grad(run(x).sum(), x)
    assert torch.equal(*gradients)
    assert not torch.equal(mlp(x), mlp(x))
