"""A numeric option of the wrong type gets an error that names it, in every layer and model."""

import inspect
from collections.abc import Sequence

import numpy as np
import pytest
import torch

from fastctr import models, nn

REQUIRED = {
    "fields": [4, 5, 6],
    "layer_sizes": (2,),
    "neighbours": (torch.zeros(4, 9, dtype=torch.int64),) * 2,
}
NO_SIZE = ([4, 4], (4,), [], "8", 2.5, True)
NO_SIZES = (4, "8", [2.5], [[2]], [None], [True])
WRONG = {
    int: (*NO_SIZE, None),
    int | None: NO_SIZE,
    Sequence[int]: (*NO_SIZES, None),
    Sequence[int] | None: NO_SIZES,
    float: ([0.5], "0.5"),
}
CLASSES = [
    kind
    for space in (nn, models)
    for kind in map(vars(space).get, space.__all__)
    if inspect.isclass(kind) and issubclass(kind, torch.nn.Module)
]


def build(kind, **options):
    parameters = inspect.signature(kind).parameters.values()
    required = {p.name: REQUIRED.get(p.name, 4) for p in parameters if p.default is p.empty}
    return kind(**required | options)


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_an_option_of_the_wrong_type_is_named(kind):
    for name, parameter in inspect.signature(kind).parameters.items():
        for wrong in WRONG.get(parameter.annotation, ()):
            with pytest.raises(ValueError, match=rf"\b{name}\b.* (must|need)"):
                build(kind, **{name: wrong})


@pytest.mark.parametrize("size", [np.int64(3), torch.tensor(3)], ids=["numpy", "tensor"])
def test_a_layer_takes_any_integer(size):
    assert nn.FieldAwareInner(size, 2, 4).table.shape == (3, 2, 4)
    assert nn.CIN(2, [size]).out_features == 3
