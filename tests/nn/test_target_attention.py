"""What `TargetAttention` promises about padding."""

import copy

import pytest
import torch
from torch.nn import functional

from fastctr import nn

every_kind = pytest.mark.parametrize(
    ("activation", "softmax"), [("dice", False), ("dice", True), ("relu", True), ("sigmoid", False)]
)


def layer_and_inputs(activation, softmax, lengths=(4, 1, 0, 3)):
    layer = nn.TargetAttention(3, (5, 4), activation, softmax, dtype=torch.float64)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    query, keys = torch.randn(len(lengths), 3).double(), torch.randn(len(lengths), 4, 3).double()
    return layer, query, keys, torch.arange(4) < torch.tensor(lengths)[:, None]


def step(layer, query, keys, mask):
    result = layer(query, keys, mask)
    return result, torch.autograd.grad(result.sin().sum(), list(layer.parameters())), layer.state_dict()


@every_kind
@pytest.mark.parametrize("training", [True, False])
def test_padding_changes_no_result_gradient_or_statistic(activation, softmax, training):
    layer, query, keys, mask = layer_and_inputs(activation, softmax)
    twin = copy.deepcopy(layer.train(training))
    longer_mask = functional.pad(mask, (2, 5))
    longer = functional.pad(keys, (0, 0, 2, 5)).masked_fill(~longer_mask[..., None], torch.nan)
    torch.testing.assert_close(step(twin, query, longer, longer_mask), step(layer, query, keys, mask))


@every_kind
@pytest.mark.parametrize("slots", [0, 4])
def test_an_empty_history_gives_zero(activation, softmax, slots):
    layer, query, keys, mask = layer_and_inputs(activation, softmax, lengths=(0, 0))
    result, gradients, state = step(layer, query, keys[:, :slots], mask[:, :slots])
    assert result.tolist() == [[0, 0, 0]] * 2
    assert not any(gradient.any() for gradient in gradients)
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_dice_is_batch_norm_over_the_real_slots():
    layer, norm = nn.TargetAttention(3, [5]), torch.nn.BatchNorm1d(5, eps=1e-8, affine=False)
    (dice,), x, mask = layer.dice, torch.randn(4, 6, 5) * 3 + 1, torch.rand(4, 6) < 0.7
    torch.nn.init.normal_(dice.alpha)
    p = norm(x[mask]).sigmoid()
    torch.testing.assert_close(dice(x, mask)[mask], x[mask] * (p + dice.alpha * (1 - p)))
    torch.testing.assert_close((dice.running_mean, dice.running_var), (norm.running_mean, norm.running_var))


@pytest.mark.parametrize("mask", [torch.ones(2, 4), torch.ones(2, 3, dtype=torch.bool)])
def test_a_wrong_mask_is_refused(mask):
    with pytest.raises(ValueError, match=r"mask \[B, T\] of bool"):
        nn.TargetAttention(3)(torch.zeros(2, 3), torch.zeros(2, 4, 3), mask)
