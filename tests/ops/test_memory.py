"""No op holds the products that it sums."""

import pytest
import torch
from torch.utils import _pytree as pytree

from fastctr._catalog import CATALOG
from tests.support.backend import use_threads
from tests.support.case import named_tensors
from tests.support.probes import peak_bytes
from tests.support.shapes import ROWS, configure

pytestmark = pytest.mark.large

MB = 10**6


def peak_and_returned(function, row, config, device):
    """The peak of forward plus backward above the inputs, and the bytes of the results and gradients."""
    arguments = pytree.tree_map_only(
        torch.Tensor, lambda t: t.to(device).requires_grad_(t.is_floating_point()), row.inputs(**config)
    )
    leaves = [tensor for tensor in named_tensors(arguments).values() if tensor.requires_grad]
    returned = []

    def step():
        results = list(named_tensors({"result": function(**arguments)}).values())
        returned.extend([*results, *torch.autograd.grad(results, leaves, [t.detach() for t in results])])

    peak = peak_bytes(step, device)
    return peak, sum(tensor.numel() * tensor.element_size() for tensor in returned)


@pytest.mark.parametrize("row", ROWS, ids=CATALOG)
def test_scratch_stays_under_100_mb(device, row):
    """At these shapes B x P x D floats take 194 MB, and B x K x F x D take 164 MB."""
    config = row.configs[0]
    if not row.name.startswith("cin"):
        config = configure(row, config | {"batch": 4096, "fields": 39, "dim": 16}, {})
    peak, returned = peak_and_returned(row.op, row, config, device)
    assert peak - returned < 100 * MB


@pytest.mark.parametrize("activation", [None, "relu"])
def test_cin_at_criteo_size_stays_under_250_mb(device, activation):
    row = CATALOG["cin"]
    config = {"batch": 4096, "fields": 39, "dim": 16, "layers": (128, 128), "activation": activation}
    assert peak_and_returned(row.op, row, config, device)[0] < 250 * MB


def test_the_measure_sees_the_products_of_the_reference(device):
    row = CATALOG["cin_layer"]
    peak, returned = peak_and_returned(row.reference, row, row.configs[0] | {"width": 1}, device)
    assert peak - returned > 160 * MB


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("cin", {"batch": 1, "fields": 16, "dim": 40_000, "layers": (32, 2)}),
        ("factorized_inner", {"batch": 1, "fields": 2, "dim": 40_000, "width": 256}),
        ("graph_propagate", {"batch": 288, "fields": 40, "dim": 256}),
    ],
)
def test_cpu_scratch_stays_under_100_mb_for_a_vast_embedding(name, config):
    with use_threads(2):
        peak, returned = peak_and_returned(CATALOG[name].op, CATALOG[name], config, torch.device("cpu"))
    assert peak - returned < 100e6
