"""Models that are given embeddings which were looked up elsewhere."""

import re

import pytest
import torch
from torch import nn

from fastctr import Field, models
from fastctr.models.blocks import CTRModel, FieldEmbedding, WithoutTables
from tests.support.probes import peak_bytes

from .variants import BY_NAME, FIELDS, over

REFUSED = [
    name
    for name in BY_NAME
    if name.startswith(("FFM", "ONN", "DIN")) or name in ("WideDeep", "FinalMLP-context")
]
ACCEPTED = [name for name in BY_NAME if name not in REFUSED]


def without_tables(variant, fields=FIELDS):
    return WithoutTables(getattr(models, variant.model), variant.fitted(fields), **variant.options)


def looked_up(model, ids, values):
    """The embeddings and the weights of an ordinary model."""
    embeddings = model.embedding(ids, values) if hasattr(model, "embedding") else None
    if not hasattr(model, "linear"):
        return embeddings, None
    return embeddings, model.linear.table._summed_by_field(ids, values).squeeze(2)


@over(ACCEPTED)
def test_logits_and_gradients_equal_the_ordinary_models(variant, process_group):
    ordinary, model = variant.scrambled(), without_tables(variant).double().eval()
    ids, values, dense = variant.inputs(5)
    left_over = model.model.load_state_dict(ordinary.state_dict(), strict=False)
    assert not left_over.missing_keys
    tables = [ordinary.get_parameter(key) for key in left_over.unexpected_keys]
    assert tables == list(ordinary.embedding_parameters())

    expected = ordinary(ids, values, dense)
    gradients = torch.autograd.grad(expected.square().sum(), list(ordinary.parameters()))
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # an unused parameter would stop the second step
        model.zero_grad()
        ordinary.zero_grad()
        logits = wrapped(*looked_up(ordinary, ids, values), dense)
        logits.square().sum().backward()
    torch.testing.assert_close(logits, expected)
    found = dict(ordinary.named_parameters()) | dict(model.model.named_parameters())
    torch.testing.assert_close([p.grad for p in found.values()], list(gradients))


def test_no_table_is_allocated():
    def build():
        return without_tables(BY_NAME["DeepFM"], [Field("user", 10**12), 10**12])

    assert peak_bytes(build, torch.device("cpu")) < 10_000


def test_it_compiles_to_one_graph():
    model = without_tables(BY_NAME["DeepFM"]).eval()
    inputs = torch.randn(5, 4, 3), torch.randn(5, 4), torch.randn(5, 2)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(*inputs), model(*inputs))


@over(REFUSED)
def test_tables_of_another_layout_are_refused(variant):
    with pytest.raises(
        ValueError,
        match=rf"{variant.model}: the table '(inner|embedding|crosses|gate.table|products\..*)' cannot",
    ):
        without_tables(variant)


class Own(CTRModel):
    def __init__(self, fields, *, extra=None, read=None):
        super().__init__(fields)
        self.embedding, self.extra, self.read = FieldEmbedding(self.fields, 2), extra, read

    def logits(self, ids, values, dense):
        return self.read(ids) if self.read else self.embedding(ids, values).sum((1, 2))


class OwnForward(Own):
    def forward(self, ids, values=None, dense=None):
        return 2 * super().forward(ids, values, dense)


def test_a_class_of_ones_own():
    embeddings = torch.randn(3, 1, 2)
    assert torch.equal(WithoutTables(Own, [9])(embeddings), embeddings.sum((1, 2)))
    for extra in (nn.Embedding(9, 2), FieldEmbedding([1], 2)):
        with pytest.raises(ValueError, match="Own: the table 'extra' cannot be looked up elsewhere"):
            WithoutTables(Own, [9], extra=extra)
    for read in (lambda ids: ids[:, 0], lambda ids: ids.shape):
        with pytest.raises((TypeError, AttributeError), match="WithoutTables has no ids"):
            WithoutTables(Own, [9], read=read)(embeddings)
    with pytest.raises(ValueError, match="defines logits, and not forward"):
        WithoutTables(OwnForward, [9])
    for wrong, name in ((models.GMF, "GMF"), (models.FM([9]), "a FM")):
        with pytest.raises(TypeError, match=f"must be a subclass of CTRModel, got {name}"):
            WithoutTables(wrong, [9])


def test_a_wrong_input_says_what_was_expected():
    e, w, dense = torch.randn(5, 4, 3), torch.randn(5, 4), torch.randn(5, 2)
    for name, inputs, text in [
        ("DeepFM", (e.flatten(1), w, dense), "embeddings must be [B, 4, 3], got [5, 12]"),
        ("DeepFM", (None, w, dense), "embeddings must be [B, 4, 3], got None"),
        ("DeepFM", (e.long(), w, dense), "embeddings must be floating point, got torch.int64"),
        ("DeepFM", (e.to("meta"), w, dense), "embeddings must be on cpu like the model, got meta"),
        ("DeepFM", (e, None, dense), "weights must be [5, 4], got None"),
        ("DeepFM", (e, w[:1], dense), "weights must be [5, 4], got [1, 4]"),
        ("DeepFM", (e, w), "dense must be [B, 2], got None"),
        ("DNN", (e, dense), "weights must be None"),
        ("LR", (e, w), "embeddings must be None"),
    ]:
        with pytest.raises(ValueError, match=re.escape(f"{name}: {text}")):
            without_tables(BY_NAME[name])(*inputs)
