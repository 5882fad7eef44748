"""Models of one's own, built from `fastctr.models.blocks`."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

from fastctr import Field, models
from fastctr.models.blocks import MLP, CTRModel, FieldEmbedding, LinearTerm, Recipe

from .variants import BY_NAME, COLUMNS, FIELDS

FM = BY_NAME["FM"]
TABLES = {"embedding": lambda fields: FieldEmbedding(fields, 3), "linear": LinearTerm}
every_table = pytest.mark.parametrize("build", TABLES.values(), ids=TABLES)


class PlainFM(nn.Module):
    def __init__(self, fields):
        super().__init__()
        self.embedding, self.linear = FieldEmbedding(fields, 3), LinearTerm(fields)

    def forward(self, ids, values=None):
        e = self.embedding(ids, values)
        return self.linear(ids, values) + (e.sum(1).square() - e.square().sum(1)).sum(1) / 2


class OwnTables(CTRModel):
    def __init__(self, fields):
        super().__init__(fields)
        self.users, self.tied, self.genres = nn.Embedding(9, 2), nn.Embedding(9, 2), nn.EmbeddingBag(9, 2)
        self.tied.weight = self.users.weight
        self.linear = nn.Linear(2, 1)

    def logits(self, ids, values, dense):
        assert ids.dtype == torch.int64
        return self.linear(self.users(ids[:, 0]) + self.genres(ids[:, 1:4])).squeeze(1)


class NoTable(CTRModel):
    def __init__(self, fields):
        super().__init__(fields, num_dense=2)
        self.mlp = MLP(2, [1])

    def forward(self, ids, values=None, dense=None):
        return self.mlp(dense).squeeze(1)


@pytest.mark.parametrize("assign", [False, True])
def test_the_blocks_in_a_plain_module_equal_the_built_in_model(assign):
    fm, (ids, values, _) = FM.scrambled(torch.float32), FM.inputs(5, torch.float32)
    with torch.device("meta"):
        own = PlainFM(FIELDS)
    (own if assign else own.to_empty(device="cpu")).load_state_dict(fm.state_dict(), assign=assign)
    torch.testing.assert_close(own(ids.int(), values), fm(ids, values))


def test_bare_sizes_and_the_defaults():
    embedding, linear = FieldEmbedding(iter([3000, 4]), 2), LinearTerm([3, 4], sparse=True)
    ids = torch.tensor([[2, 1]])
    assert torch.equal(embedding(ids)[0], embedding.weight[[2, 3001]])
    assert embedding.weight.std().item() == pytest.approx(0.01, rel=0.1)
    (embedding(ids).sum() + linear(ids).sum()).backward()
    assert (embedding.weight.grad.is_sparse, linear.table.weight.grad.is_sparse) == (False, True)


@every_table
def test_a_table_checks_the_range_of_each_field(build):
    table, (ids, _, _) = build(FIELDS), FM.inputs(3)
    for column, field in enumerate(COLUMNS):
        for bad in (-1, field.size):
            wrong = ids.clone()
            wrong[2, column] = bad
            with pytest.raises(IndexError, match=rf"field '{field.name}'.*got {bad} at \[2, {column}\]"):
                table(wrong)


@every_table
def test_a_table_names_a_wrong_input(build):
    table, (ids, values, _) = build(FIELDS), FM.inputs(3)
    for inputs, text in [
        ((ids[:, :1],), "ids must be [B, 6] for user, genres x3, price, item, got [3, 1]"),
        ((ids.float(),), "ids must be int32 or int64, got torch.float32"),
        ((ids, values[:1]), "values must be [3, 6]"),
        ((ids, values.to("meta")), "values must be on cpu"),
    ]:
        with pytest.raises(ValueError, match=re.escape(text)):
            table(*inputs)
    with pytest.raises(ValueError, match="fields must number at least 1, got 0"):
        build([])


def test_an_mlp_needs_a_width():
    with pytest.raises(ValueError, match="MLP: in_features must be an integer of at least 1, got 0"):
        MLP(0, [4])


def test_a_subclass_with_plain_tables_gets_checked_inputs():
    model, (ids, _, _) = OwnTables(FIELDS), FM.inputs(3)
    assert model(ids.int()).shape == (3,)
    assert list(model.embedding_parameters()) == [model.users.weight, model.genres.weight]
    assert model.recipe == Recipe()
    with pytest.raises(ValueError, match=r"OwnTables: ids must be \[B, 6\]"):
        model(ids[:, :4])
    ids[1, 0] = 5  # within the plain table, but not within the field
    with pytest.raises(IndexError, match="field 'user'"):
        model(ids)


def test_a_subclass_may_have_no_table_and_its_own_forward():
    model, loaded, dense = NoTable(FIELDS), NoTable(FIELDS), torch.randn(3, 2)
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(None, dense=dense), model(None, dense=dense))
    assert not list(model.embedding_parameters())


def test_a_subclass_that_computes_nothing_says_so():
    model = CTRModel([2])
    model.load_state_dict({})
    with pytest.raises(NotImplementedError, match=r"must define logits\(ids, values, dense\), or forward"):
        model(torch.tensor([[1]]))


def test_a_table_of_some_fields_is_not_started_from_the_wrong_rows():
    model = CTRModel(FIELDS)
    model.items = FieldEmbedding([Field("item", 6)], 3)
    with pytest.raises(ValueError, match="each table must hold all the fields, got one of item"):
        model.init_from_vectors("user", torch.zeros(5, 3))


def test_each_class_has_a_name_of_its_own():
    trees = [ast.parse(file.read_text()) for file in Path(models.__file__).parent.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["MLP"]
