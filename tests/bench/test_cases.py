from fastctr._catalog import CATALOG
from fastctr.bench._cases import select


def test_the_default_is_every_config_of_the_catalog():
    expected = [(row.name, config) for row in CATALOG.values() for config in row.configs]
    assert [(case.row.name, case.config) for case in select()] == expected
    assert [case.config for case in select(first_only=True)] == [row.configs[0] for row in CATALOG.values()]


def test_a_value_goes_to_the_ops_that_have_its_key_and_equal_cases_run_once():
    overrides = {
        "batch": ["7", "70"],
        "fields": ["3"],
        "dim": ["2"],
        "layers": ["4,6"],
        "activation": ["None"],
    }
    assert list(map(str, select(["bi_interaction", "cin"], overrides))) == [
        "bi_interaction 7x3x2",
        "bi_interaction 70x3x2",
        "cin 7x3x2 layers=4,6",
        "cin 70x3x2 layers=4,6",
    ]


def test_values_take_the_kind_that_the_catalog_has():
    (case,) = select(["cin"], {"layers": ["8"], "bias": ["true"], "activation": ["relu"]}, first_only=True)
    assert case.config == CATALOG["cin"].configs[0] | {"layers": (8,), "bias": True, "activation": "relu"}


def test_scales_multiply_the_built_in_batches_alone():
    own = CATALOG["cin"].configs[0]["batch"]
    scaled = select(["cin"], first_only=True, scales=[8, 32])
    assert [case.config["batch"] for case in scaled] == [8 * own, 32 * own]
    (given,) = select(["cin"], {"batch": ["7"]}, first_only=True, scales=[8, 32])
    assert given.config["batch"] == 7
