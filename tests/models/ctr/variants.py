"""The table of model variants that the generic tests run over, and their inputs."""

from dataclasses import dataclass

import pytest
import torch

from fastctr import Field, models

FIELDS = (Field("user", 5), Field("genres", 4, slots=3), Field("price", 1), Field("item", 6))
COLUMNS = [field for field in FIELDS for _ in range(field.slots)]


@dataclass(frozen=True)
class Variant:
    name: str
    ops: set[str]  # the fused ops that it must call
    options: dict

    @property
    def model(self):
        return self.name.partition("-")[0]

    @property
    def labels(self):
        """The axes of its logits after the batch."""
        return {"MMoE": (3,), "ESMM": (2,)}.get(self.model, ())

    def fitted(self, fields=FIELDS):
        """DIN needs a sequence. It gets the genres as a history of items."""
        names = [getattr(field, "name", "") for field in fields]
        if self.model != "DIN" or names != [field.name for field in FIELDS]:
            return fields
        user, genres, price, item = fields
        return user, Field("genres", item.size, genres.slots, sequence_of="item"), price, item

    def build(self, fields=FIELDS, **options):
        return getattr(models, self.model)(self.fitted(fields), **self.options | options)

    def scrambled(self, dtype=torch.float64, **options):
        """In eval mode, with no weight or statistic left at a start that could hide a mistake."""
        model = self.build(**options).to(dtype).eval()
        for key, tensor in model.state_dict().items():
            if key.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif key.endswith("bias"):  # keeps the ReLUs of such small layers alive
                tensor.uniform_(0.1, 0.6)
            elif tensor.is_floating_point():
                tensor.normal_(0, 0.5)
        return model

    def inputs(self, batch, dtype=torch.float64, device="cpu"):
        """ids, values and dense. The first sample pads one of its genres."""
        ids = torch.stack([torch.randint(field.size, (batch,)) for field in COLUMNS], dim=1)
        values = torch.randn(ids.shape, dtype=dtype)
        values[:1, 3] = 0
        dense = (
            torch.randn(batch, self.options["num_dense"], dtype=dtype)
            if "num_dense" in self.options
            else None
        )
        return tuple(t if t is None else t.to(device) for t in (ids, values, dense))


def _variant(name, ops="", **options):
    return Variant(name, set(ops.split()), options if name == "LR" else {"embed_dim": 3} | options)


_MLP = {"hidden": (8, 7), "num_dense": 2, "dropout": 0.25}
_NORMED = _MLP | {"batch_norm": True}
_UNNORMED = _MLP | {"batch_norm": False}
_HEADS = {"num_heads": 2, "head_dim": 4}

# The first variant of each model bears its bare name.
VARIANTS = [
    _variant("LR"),
    _variant("FM", "bi_interaction"),
    _variant("FFM", "field_aware_inner"),
    _variant("DNN", **_NORMED),
    # 24 tuples fit the buckets; 30 and 120 are hashed.
    _variant(
        "WideDeep", crosses=[("genres", "item"), (0, 3), ("item", "user", "genres")], cross_buckets=24, **_MLP
    ),
    _variant("WideDeep-uncrossed", **_NORMED),
    _variant("DeepCrossing", **_MLP),
    _variant("DeepCrossing-raw", embed_relu=False, **_NORMED),
    _variant("PNN", "pairwise_inner", **_NORMED),
    _variant("PNN-factorized", "factorized_inner", product="factorized", **_MLP),
    _variant("PNN-outer", "outer_projection", product="outer", **_MLP),
    _variant("PNN-kernel", "pairwise_bilinear", product="kernel", **_MLP),
    _variant("PNN-diagonal", "pairwise_bilinear", product="kernel", kernel="diagonal", **_MLP),
    _variant("PNN-scalar", "pairwise_bilinear", product="kernel", kernel="scalar", **_MLP),
    _variant(
        "PNN-concat", "pairwise_inner outer_projection", product="inner+outer", combine="concat", **_MLP
    ),
    _variant("DeepFM", "bi_interaction", **_NORMED),
    _variant("NFM", "bi_interaction", **_NORMED),
    _variant("NFM-unnormed", "bi_interaction", batch_norm=False, **_MLP),
    _variant("AFM", "pairwise_attention", attention_dim=5, attention_dropout=0.25),
    _variant("DCN", "cross", cross_layers=3, **_NORMED),
    _variant("XDeepFM", "cin", cin_sizes=(4, 3), **_MLP),
    _variant(
        "XDeepFM-split",
        "cin",
        cin_sizes=(4, 6, 3),
        cin_bias=True,
        cin_activation="relu",
        cin_split_half=True,
        **_NORMED,
    ),
    _variant("ONN", "field_aware_inner", **_NORMED),
    _variant("ONN-outer", operation="outer", batch_norm=False, **_MLP),
    _variant("ONN-subnetwork", operation="subnetwork", item_fields=["genres", "item"], **_NORMED),
    _variant(
        "ONN-both",
        "field_aware_inner",
        operation="inner+outer",
        user_fields=["item"],
        item_fields=["user", "genres"],
        **_NORMED,
    ),
    _variant("FiGNN", "field_attention graph_propagate", **_HEADS),
    _variant("FiGNN-bare", "graph_propagate", self_attention=False, gru=False, steps=3, share_steps=False),
    _variant("AutoInt", "field_attention", attention_layers=2, **_HEADS),
    _variant("AutoInt-deep", "field_attention", attention_layers=1, scaled=False, **_HEADS, **_NORMED),
    _variant("DCNv2", cross_layers=2, **_NORMED),
    _variant("DCNv2-low_rank", cross_layers=2, rank=4, structure="stacked", **_UNNORMED),
    _variant("DCNv2-mixture", cross_layers=2, rank=4, experts=3, **_UNNORMED),
    _variant("DLRM", "pairwise_inner", bottom_hidden=(5,), **_NORMED),
    _variant("DLRM-no_dense", "pairwise_inner", hidden=(8, 7)),
    _variant("FwFM", "pairwise_bilinear"),
    _variant("FwFM-diagonal", "pairwise_bilinear", kernel="diagonal"),
    _variant("FwFM-full", "pairwise_bilinear", kernel="full"),
    _variant("FiBiNET", "pairwise_product", reduction=1, **_NORMED),
    _variant("FiBiNET-field", "pairwise_product", kernel="field", reduction=1, **_MLP),
    _variant("FiBiNET-shared", "pairwise_product", kernel="shared", reduction=2, **_MLP),
    _variant("MaskNet", blocks=(6, 5), **_NORMED),
    _variant("MaskNet-serial", blocks=(6, 5), structure="serial", mask_ratio=0.5, embed_norm=False, **_MLP),
    _variant("FinalNet", second_hidden=(4,), **_NORMED | {"hidden": (8, 6)}),
    _variant("FinalNet-single", second_hidden=(), combine="add", field_gate=False, **_UNNORMED),
    _variant("FinalMLP", second_hidden=(5,), **_NORMED),
    _variant(
        "FinalMLP-context",
        second_hidden=(4,),
        num_heads=2,
        context=["item", "genres"],
        second_context=[0],
        gate_hidden=(5,),
        **_UNNORMED | {"hidden": (8, 6)},
    ),
    _variant("DIN", "target_projection", attention_hidden=(5, 4), **_NORMED),
    _variant(
        "DIN-softmax",
        "target_projection",
        attention_hidden=(5,),
        attention_activation="sigmoid",
        attention_softmax=True,
        **_MLP,
    ),
    _variant("MMoE", num_labels=3, num_experts=2, tower_hidden=(5,), **_NORMED),
    _variant("ESMM", **_NORMED),
]
BY_NAME = {variant.name: variant for variant in VARIANTS}


def over(names):
    return pytest.mark.parametrize("variant", [BY_NAME[name] for name in names], ids=list(names))


every_variant = over(BY_NAME)
every_model = over([name for name in BY_NAME if "-" not in name])


def logits_and_gradients(model, inputs):
    """Under one seed, so that two runs draw the same dropout."""
    torch.manual_seed(1)
    logits = model(*inputs)
    return logits, torch.autograd.grad(weighted_sum(logits), list(model.parameters()))


def weighted_sum(logits):
    return (logits.flatten() * torch.linspace(-1, 2, logits.numel(), device=logits.device)).sum()
