"""Bad input gets an error that names its cause."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import fastctr
from fastctr import Field, models

from .variants import BY_NAME, FIELDS, every_model


def raises(kind, text):
    return pytest.raises(kind, match=re.escape(text))


@every_model
@pytest.mark.parametrize("mode", [nullcontext, fastctr.use_reference])
def test_an_id_out_of_range_names_its_field(variant, mode):
    model, (ids, values, dense) = variant.build(), variant.inputs(3, torch.float32)
    for column, field in enumerate(f for f in model.fields for _ in range(f.slots)):
        for bad in (-1, field.size, 2**63 - 1):
            wrong = ids.clone()
            wrong[2, column] = bad
            text = f"field '{field.name}' must be in [0, {field.size}), got {bad} at [2, {column}]"
            with mode(), raises(IndexError, text):
                model(wrong, values, dense)


@every_model
def test_a_wrong_input_says_what_was_expected(variant):
    model, (ids, values, dense) = variant.build(), variant.inputs(3, torch.float32)
    layout = "for user, genres x3, price, item"
    cases = [
        ((ids[:, :4], None, dense), f"ids must be [B, 6] {layout}, got [3, 4]"),
        ((ids[0], None, dense), f"ids must be [B, 6] {layout}, got [6]"),
        ((ids.float(), None, dense), "ids must be int32 or int64, got torch.float32"),
        ((ids.to("meta"), None, dense), "ids must be on cpu like the model, got meta"),
        ((ids, values[:1], dense), f"values must be [3, 6] {layout}, got [1, 6]"),
    ]
    if dense is None:
        cases += [((ids, values, values), "dense needs a model with an MLP, built with num_dense")]
    else:
        cases += [((ids, values), "dense must be [B, 2], got None")]
        cases += [((ids, values, dense[:2]), "dense must be [3, 2], got [2, 2]")]
    for inputs, text in cases:
        with raises(ValueError, f"{variant.model}: {text}"):
            model(*inputs)
    with raises(TypeError, "ids must be a tensor, got ndarray"):
        model(ids.numpy(), values, dense)


def test_a_bare_size_is_a_field_named_by_its_position():
    model = models.FM([Field("user", np.int64(5)), *np.array([3, 4])])
    assert model.fields == (Field("user", 5), Field("field_1", 3), Field("field_2", 4))
    assert all(type(field.size) is int for field in model.fields)


@pytest.mark.parametrize(
    ("build", "kind", "text"),
    [
        (lambda: Field("a", 0), ValueError, "field 'a': size must be at least 1, got 0"),
        (lambda: Field("a", 2, slots=0), ValueError, "field 'a': slots must be at least 1, got 0"),
        (lambda: Field("a", 2.5), TypeError, "field 'a': size must be an integer, got 2.5"),
        (lambda: Field(3, 2), TypeError, "name must be a string, got 3"),
        (lambda: models.FM(39), TypeError, "fields must be a list of Field or of sizes, got 39"),
        (lambda: models.FM([]), ValueError, "FM: fields must number at least 1, got 0"),
        (lambda: models.FiGNN([4]), ValueError, "FiGNN: fields must number at least 2, got 1"),
        (lambda: models.FM([Field("a", 2)] * 2), ValueError, "field names must differ, got 'a' 2 times"),
        (
            lambda: models.WideDeep(FIELDS, crosses=["user", "item"]),
            TypeError,
            "each of crosses must be a list",
        ),
    ],
)
def test_bad_fields(build, kind, text):
    with raises(kind, text):
        build()


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [
        ("FM", {"embed_dim": 0}, "embed_dim must be an integer of at least 1, got 0"),
        ("DCN", {"embed_dim": 2.5}, "embed_dim must be an integer of at least 1, got 2.5"),
        ("FFM", {"init_std": -1}, "init_std must not be negative, got -1"),
        ("DNN", {"hidden": 400}, "hidden must be a sequence of positive sizes, got 400"),
        ("DeepCrossing", {"hidden": (4, 0)}, "hidden must be a sequence of positive sizes, got (4, 0)"),
        ("DNN", {"dropout": 2}, "dropout must be from 0 to 1, got 2"),
        ("DNN", {"num_dense": -1}, "num_dense must be an integer of at least 0, got -1"),
        ("WideDeep", {"crosses": [("user", "itme")]}, "no field 'itme': the 4 fields are user, genres"),
        ("WideDeep", {"crosses": [(0, 4)]}, "there is no field 4"),
        ("WideDeep", {"crosses": [("user",)]}, "each of crosses must have two or more fields"),
        ("WideDeep", {"crosses": [("user", 0)]}, "each of crosses must not repeat a field"),
        ("WideDeep", {"cross_buckets": 0}, "cross_buckets must be an integer of at least 1"),
        ("PNN", {"product": "dot"}, "product must be one of 'inner', 'factorized'"),
        ("PNN", {"combine": "sum"}, "combine must be one of 'add', 'concat', got 'sum'"),
        ("PNN", {"kernel": "scalar"}, "kernel='scalar' needs product=\"kernel\""),
        ("PNN", {"hidden": ()}, "hidden must have at least one size"),
        ("DCN", {"cross_layers": 0}, "cross_layers must be an integer of at least 1"),
        ("ONN", {"operation": "kernel"}, "operation must be one of"),
        ("ONN", {"user_fields": [0], "item_fields": ["user"]}, "field 'user' is in both"),
        ("ONN", {"user_fields": [0, 1, 2, 3]}, "pairs need a user field and an item field, got 4 and 0"),
        ("FiGNN", {"steps": 0}, "steps must be an integer of at least 1"),
        ("AutoInt", {"num_dense": 2}, "give hidden one or more sizes"),
        ("DCNv2", {"cross_layers": 0}, "cross_layers must be an integer of at least 1"),
        ("DCNv2", {"rank": 0}, "rank must be an integer of at least 1, got 0"),
        ("DCNv2", {"rank": 2, "experts": 0}, "experts must be an integer of at least 1, got 0"),
        ("DCNv2", {"experts": 4}, "experts needs rank"),
        ("DCNv2", {"structure": "serial"}, "structure must be one of 'parallel', 'stacked', got 'serial'"),
        ("DLRM", {"bottom_hidden": 64}, "bottom_hidden must be a sequence of positive sizes, got 64"),
        ("FwFM", {"kernel": "matrix"}, "FwFM: kernel must be one of 'scalar', 'diagonal', 'full'"),
        ("FiBiNET", {"kernel": "all"}, "FiBiNET: kernel must be one of 'pair', 'field', 'shared'"),
        ("FiBiNET", {"reduction": 0}, "reduction must be an integer of at least 1, got 0"),
        ("MaskNet", {"blocks": ()}, "blocks must be one or more positive sizes, got ()"),
        ("MaskNet", {"structure": "stacked"}, "structure must be one of 'parallel', 'serial'"),
        ("MaskNet", {"mask_ratio": 0}, "mask_ratio must be a positive number, got 0"),
        ("MaskNet", {"dropout": "0.1"}, "MaskNet: dropout must be from 0 to 1, got '0.1'"),
        ("FinalNet", {"hidden": ()}, "hidden must be one or more positive sizes, got ()"),
        ("FinalNet", {"second_hidden": (4, 3)}, "second_hidden must have even sizes"),
        ("FinalNet", {"combine": "sum"}, "combine must be one of 'concat', 'add', got 'sum'"),
        ("FinalNet", {"dropout": 2}, "FinalNet: dropout must be from 0 to 1, got 2"),
        ("FinalMLP", {"second_hidden": ()}, "second_hidden must be one or more positive sizes, got ()"),
        ("FinalMLP", {"num_heads": 7}, "must divide the last size of hidden and of second_hidden, 7 and 5"),
        ("FinalMLP", {"context": ["itme"]}, "there is no field 'itme'"),
        ("FinalMLP", {"second_context": ["user", 0]}, "second_context must not repeat a field"),
        ("FinalMLP", {"gate_hidden": 8}, "gate_hidden must be a sequence of positive sizes, got 8"),
    ],
)
def test_bad_options(name, options, text):
    with raises(ValueError, text):
        BY_NAME[name].build(**options)


def test_bad_starts_change_nothing():
    model, fm = BY_NAME["DeepFM"].build(), BY_NAME["FM"]
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with raises(ValueError, "the FM must have embed_dim=3, got 4"):
        model.init_from_fm(fm.build(embed_dim=4))
    with raises(ValueError, "the FM must have 4 fields, got 2"):
        model.init_from_fm(fm.build(FIELDS[:2]))
    with raises(ValueError, "the FM must have Field(name='user'"):
        model.init_from_fm(fm.build(FIELDS[::-1]))
    with raises(TypeError, "fm must be a fastctr.models.FM, got FFM"):
        model.init_from_fm(BY_NAME["FFM"].build())
    with raises(ValueError, "vectors of field 'item' must be [6, 3], got [6, 4]"):
        model.init_from_vectors("item", torch.zeros(6, 4))
    with raises(ValueError, "LR: there are no embeddings"):
        models.LR(FIELDS).init_from_vectors("item", torch.zeros(6, 1))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
