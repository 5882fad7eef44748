"""Saved models and their configurations depend on what released.json records. Add to it; never change it."""

import inspect
import json
from pathlib import Path

from fastctr import models

from .variants import VARIANTS, every_model, every_variant

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def test_every_model_has_a_variant():
    assert {variant.model for variant in VARIANTS} == set(models.ctr.__all__) <= set(models.__all__)


@every_model
def test_options_and_their_defaults(variant):
    fields, *options = inspect.signature(getattr(models, variant.model)).parameters.values()
    assert fields.name == "fields"
    assert all(option.kind is option.KEYWORD_ONLY for option in options)
    assert [f"{option.name}={option.default!r}" for option in options] == RELEASED["options"][variant.model]


@every_variant
def test_state_dict_keys_and_shapes(variant):
    found = [f"{key} {list(tensor.shape)}" for key, tensor in variant.build().state_dict().items()]
    assert found == RELEASED["state_dict"][variant.name]
