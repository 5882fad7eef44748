"""The peers' own models, each with a batch, for the tests and for benchmarks/accelerate.py."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from .peers import load, load_zoo


@dataclass(frozen=True)
class Size:
    batch: int = 6
    fields: int = 5
    dim: int = 3
    rows: int = 7  # of each field
    hidden: tuple[int, ...] = (8,)
    cin: tuple[int, ...] = (6, 8, 4)
    attention: int = 4
    depth: int = 3
    history: int = 4
    rank: int = 2
    dropout: float = 0.25

    def ids(self):
        return torch.randint(self.rows, (self.batch, self.fields))

    def labels(self):
        return (torch.arange(self.batch) % 2).to(torch.get_default_dtype())

    @property
    def names(self):
        return [f"f{n}" for n in range(self.fields)]


@dataclass
class Example:
    model: nn.Module
    inputs: tuple
    loss: Callable  # of a model, as the peer trains it


def _scored(model, inputs, size, criterion=functional.binary_cross_entropy):
    return Example(model, inputs, lambda model: criterion(model(*inputs).flatten(), size.labels()))


def _layer(layer, *inputs):
    """A layer, or an option of one, that no model of the peer uses."""
    inputs = tuple(x.requires_grad_(x.is_floating_point()) for x in inputs)
    return Example(layer, inputs, lambda layer: layer(*inputs).sin().mean())


def _fields(size):
    return torch.randn(size.batch, size.fields, size.dim)


def _history(size):
    """A candidate, a history and its length. The first is full, and the second has one item."""
    lengths = torch.arange(size.batch) % size.history
    lengths = lengths.masked_fill(lengths == 0, size.history)
    return torch.randn(size.batch, size.dim), torch.randn(size.batch, size.history, size.dim), lengths


def _heads(size):
    return 2 if size.dim % 2 == 0 else size.dim


def mixture(module, depth_option, size):
    layer = load(module).CrossNetMix(size.fields * size.dim, low_rank=size.rank, **{depth_option: size.depth})
    return _layer(layer, _fields(size).flatten(1))


def torchfm(name, size, **options):
    file, kind, settings = {
        "FM": ("fm", "FactorizationMachineModel", {}),
        "DeepFM": ("dfm", "DeepFactorizationMachineModel", {"dropout": size.dropout}),
        "NFM": ("nfm", "NeuralFactorizationMachineModel", {"dropouts": (size.dropout,) * 2}),
        "FFM": ("ffm", "FieldAwareFactorizationMachineModel", {}),
        "FNFM": ("fnfm", "FieldAwareNeuralFactorizationMachineModel", {"dropouts": (size.dropout,) * 2}),
        "PNN": ("pnn", "ProductNeuralNetworkModel", {"dropout": size.dropout}),
        "DCN": ("dcn", "DeepCrossNetworkModel", {"num_layers": size.depth, "dropout": size.dropout}),
        "AFM": (
            "afm",
            "AttentionalFactorizationMachineModel",
            {"attn_size": size.attention, "dropouts": (size.dropout,) * 2},
        ),
        "AutoInt": (
            "afi",
            "AutomaticFeatureInteractionModel",
            {"atten_embed_dim": 4 * size.attention, "num_heads": 2, "num_layers": size.depth},
        ),
        "xDeepFM": (
            "xdfm",
            "ExtremeDeepFactorizationMachineModel",
            {"cross_layer_sizes": size.cin, "dropout": size.dropout},
        ),
    }[name]
    if name not in ("FM", "FFM", "AFM"):
        settings["mlp_dims"] = size.hidden
    kind = getattr(load(f"torchfm.model.{file}"), kind)
    return _scored(kind([size.rows] * size.fields, size.dim, **settings, **options), (size.ids(),), size)


def torchfm_kernel(kind, size):
    return _layer(load("torchfm.layer").OuterProductNetwork(size.fields, size.dim, kind), _fields(size))


def deepctr(name, size, **options):
    inputs = load("deepctr_torch.inputs")
    columns = [inputs.SparseFeat(field, size.rows, size.dim) for field in size.names]
    settings = {
        "xDeepFM": {"cin_layer_size": size.cin},
        "DCN": {"cross_num": size.depth},
        "DCNMix": {"cross_num": size.depth, "low_rank": size.rank},
        "AutoInt": {"att_layer_num": size.depth, "att_head_num": _heads(size)},
        "AFM": {"attention_factor": size.attention, "afm_dropout": size.dropout},
    }.get(name, {})
    if name != "AFM":
        settings["dnn_hidden_units"] = size.hidden
    kind = getattr(load("deepctr_torch.models"), name)
    model = kind(*[columns] * (1 if name == "PNN" else 2), **settings, **options)
    x = size.ids().to(torch.get_default_dtype())

    def loss(model):
        fit = functional.binary_cross_entropy(model(x).flatten(), size.labels(), reduction="sum")
        return fit + model.get_regularization_loss().sum()

    return Example(model, (x,), loss)


def deepctr_vectors(size):
    layer, fields = load("deepctr_torch.layers").InnerProductLayer(reduce_sum=False), _fields(size)
    return _layer(_OfEachField(layer), fields)


class _OfEachField(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.split(1, dim=1))


def deepctr_attention(size):
    layer = load("deepctr_torch.layers").InteractingLayer(size.dim, 1, use_res=False, scaling=True)
    return _layer(layer, _fields(size))


def deepctr_din(size, **options):
    pooling = load("deepctr_torch.layers").AttentionSequencePoolingLayer
    query, keys, lengths = _history(size)
    layer = pooling((4 * size.attention, size.attention), embedding_dim=size.dim, **options)
    return _layer(layer, query[:, None], keys, lengths[:, None])


def fuxictr_din(size, **options):
    layer = load("fuxictr.pytorch.layers").DIN_Attention(size.dim, [4 * size.attention], **options)
    query, keys, lengths = _history(size)
    return _layer(layer, query, keys, torch.arange(size.history) < lengths[:, None])


def fuxictr_layer(name, size, **options):
    layers, x = load("fuxictr.pytorch.layers"), _fields(size)
    if name == "CrossNet":
        return _layer(layers.CrossNet(size.fields * size.dim, size.depth), x.flatten(1))
    if name.startswith("Bilinear"):
        options["embedding_dim"] = size.dim
    if name == "CompressedInteractionNet":
        options = {"cin_hidden_units": size.cin, "output_dim": 2} | options
    return _layer(getattr(layers, name)(size.fields, **options), x)


def fuxictr_zoo(name, size, **options):
    kind = load_zoo(name)
    features = load("fuxictr.features").FeatureMap("example", "unused")
    spec = {"type": "categorical", "source": "", "vocab_size": size.rows}
    features.features.update({field: dict(spec) for field in size.names})
    features.num_fields, features.labels, features.default_emb_dim = size.fields, ["label"], size.dim
    hidden = list(size.hidden)
    settings = {
        "AFM": {"attention_dim": size.attention, "attention_dropout": [size.dropout] * 2},
        "DCN": {"dnn_hidden_units": hidden, "num_cross_layers": size.depth},
        "AutoInt": {"dnn_hidden_units": hidden, "attention_dim": 4 * size.attention, "num_heads": 2},
        "DLRM": {"top_mlp_units": hidden},
        "xDeepFM": {"dnn_hidden_units": hidden, "cin_hidden_units": list(size.cin)},
    }.get(name, {"hidden_units": hidden})
    training = {"optimizer": "adam", "loss": "binary_crossentropy", "metrics": [], "verbose": 0}
    model = kind(features, embedding_dim=size.dim, model_root="unused", **training, **settings, **options)
    batch = dict(zip(size.names, size.ids().t().contiguous(), strict=True))
    return Example(model, (batch,), lambda model: model.compute_loss(model(batch), size.labels()[:, None]))


def rechub(name, size, **options):
    sparse = load("torch_rechub.basic.features").SparseFeature
    features = [sparse(field, size.rows, size.dim) for field in size.names]
    mlp = {"dims": list(size.hidden), "dropout": size.dropout}
    arguments = {
        "AFM": (features, size.dim),
        "DCN": (features, size.depth, mlp),
        "DCNv2": (features, size.depth, mlp, "parallel", True, size.rank),
        "DeepFM": (features, features, mlp),
        "FiBiNet": (features, mlp),
    }[name]
    model = getattr(load("torch_rechub.models.ranking"), name)(*arguments, **options)
    return _scored(model, (dict(zip(size.names, size.ids().t().contiguous(), strict=True)),), size)


def rechub_cin(size):
    return _layer(load("torch_rechub.basic.layers").CIN(size.fields, size.cin), _fields(size))


def rechub_attention(size):
    return _layer(load("torch_rechub.basic.layers").InteractingLayer(size.dim, _heads(size)), _fields(size))


def rechub_din(size, **options):
    query, keys, _ = _history(size)
    layer = load("torch_rechub.models.ranking.din").ActivationUnit(size.dim, [4 * size.attention], **options)
    return _layer(layer, keys, query)


def rechub_ffm(size):
    vectors = torch.randn(size.batch, size.fields, size.fields, size.dim)
    return _layer(load("torch_rechub.basic.layers").FFM(size.fields), vectors)


class _Config(dict):
    """Reads as RecBole's own does, which NumPy 2 breaks."""

    def __missing__(self, key):
        return None

    @property
    def final_config_dict(self):
        return self


def recbole(name, size, all_kinds=False, **options):
    """With `all_kinds`, the last three features are a number, a list of tokens and a list of numbers."""
    kinds = load("recbole.utils").FeatureType
    types = dict.fromkeys(size.names, kinds.TOKEN)
    batch = dict(zip(size.names, size.ids().t().contiguous(), strict=True), label=size.labels())
    if all_kinds:
        number, tokens, numbers = size.names[-3:]
        types |= {number: kinds.FLOAT, tokens: kinds.TOKEN_SEQ, numbers: kinds.FLOAT_SEQ}
        batch[number] = torch.stack([torch.rand(size.batch), batch[number]], dim=1)
        batch[tokens] = size.ids()
        batch[numbers] = torch.stack([torch.rand(size.batch, size.fields), size.ids()], dim=2)
    dataset = SimpleNamespace(fields=lambda source: size.names, field2type=types, num=lambda name: size.rows)
    config = _Config(
        LABEL_FIELD="label",
        device=torch.device("cpu"),
        numerical_features=size.names,
        embedding_size=size.dim,
        mlp_hidden_size=list(size.hidden),
        cin_layer_size=size.cin,
        t_cin=list(size.cin),
        attention_size=size.attention,
        cross_layer_num=size.depth,
        depth=size.depth,
        n_layers=size.depth,
        num_heads=2,
        expert_num=4,
        low_rank=size.rank,
        reg_weight=1e-3,
        **dict.fromkeys(("dropout_prob", "hidden_dropout_prob", "attn_dropout_prob"), size.dropout),
        **options,
    )
    kind = getattr(load(f"recbole.model.context_aware_recommender.{name.lower()}"), name)
    return Example(kind(config, dataset), (batch,), lambda model: model.calculate_loss(batch))


def recbole_din(size, **options):
    slots, sizes = torch.arange(size.history)[None], [4 * size.dim, 4 * size.attention, size.attention]
    return _layer(load("recbole.model.layers").SequenceAttLayer(slots, sizes, **options), *_history(size))


def torchrec_dlrm(size):
    library = load("torchrec")
    tables = [library.EmbeddingBagConfig(size.rows, size.dim, f, feature_names=[f]) for f in size.names]
    bags = library.EmbeddingBagCollection(tables)
    ids = size.ids().t().flatten()
    sparse = library.KeyedJaggedTensor.from_lengths_sync(size.names, ids, torch.ones_like(ids))
    inputs = torch.rand(size.batch, 13), sparse
    model = load("torchrec.models.dlrm").DLRM(bags, 13, [*size.hidden, size.dim], [*size.hidden, 1])
    return _scored(model, inputs, size, functional.binary_cross_entropy_with_logits)


def torchrec_cross(size):
    layer = load("torchrec.modules.crossnet").VectorCrossNet(size.fields * size.dim, size.depth)
    return _layer(layer, _fields(size).flatten(1))


def torchrec_mixture(experts, size):
    kind = load("torchrec.modules.crossnet").LowRankMixtureCrossNet
    return _layer(kind(size.fields * size.dim, size.depth, experts, size.rank), _fields(size).flatten(1))


def _plain(peer, build, names):
    return {f"{peer} {name}": partial(build, name) for name in names.split()}


_INNER = "InnerProductInteraction"
_SHARED_FIELDS = {0: ["f0", "f3"], 1: ["f1"], 2: ["f2", "f4"]}

# By "peer model". Each takes a Size.
EXAMPLES = {
    **_plain("torchfm", torchfm, "FM DeepFM NFM FFM DCN AFM"),
    "torchfm xDeepFM": partial(torchfm, "xDeepFM", split_half=False),
    "torchfm xDeepFM, split": partial(torchfm, "xDeepFM", split_half=True),
    "torchfm inner PNN": partial(torchfm, "PNN", method="inner"),
    "torchfm outer PNN": partial(torchfm, "PNN", method="outer"),
    "torchfm vec kernel": partial(torchfm_kernel, "vec"),
    "torchfm num kernel": partial(torchfm_kernel, "num"),
    "torchfm AutoInt": partial(torchfm, "AutoInt", dropouts=(0, 0)),
    "torchfm AutoInt, dropout": partial(torchfm, "AutoInt", dropouts=(0.25, 0.25), has_residual=False),
    **_plain("deepctr-torch", deepctr, "DeepFM NFM IFM DCN DCNMix AFM xDeepFM AutoInt FiBiNET"),
    "deepctr-torch FiBiNET, each": partial(deepctr, "FiBiNET", bilinear_type="each"),
    "deepctr-torch FiBiNET, all": partial(deepctr, "FiBiNET", bilinear_type="all"),
    "deepctr-torch CrossNetMix": partial(mixture, "deepctr_torch.layers", "layer_num"),
    "deepctr-torch scaled attention": deepctr_attention,
    "deepctr-torch pair vectors": deepctr_vectors,
    "deepctr-torch DIN": partial(deepctr_din, att_activation="dice"),
    "deepctr-torch DIN, softmax": partial(deepctr_din, weight_normalization=True),
    "deepctr-torch xDeepFM, no split": partial(deepctr, "xDeepFM", cin_split_half=False),
    "deepctr-torch xDeepFM, linear": partial(deepctr, "xDeepFM", cin_activation="linear"),
    "deepctr-torch xDeepFM, PReLU": partial(deepctr, "xDeepFM", cin_activation="prelu"),
    "deepctr-torch inner PNN": partial(deepctr, "PNN"),
    "deepctr-torch outer PNN": partial(deepctr, "PNN", use_inner=False, use_outter=True),
    "deepctr-torch PNN, vec": partial(deepctr, "PNN", use_outter=True, kernel_type="vec"),
    "deepctr-torch PNN, num": partial(deepctr, "PNN", use_outter=True, kernel_type="num"),
    "FuxiCTR product_sum": partial(fuxictr_layer, _INNER, output="product_sum"),
    "FuxiCTR bi_interaction": partial(fuxictr_layer, _INNER, output="bi_interaction"),
    "FuxiCTR inner_product": partial(fuxictr_layer, _INNER, output="inner_product"),
    "FuxiCTR CrossNet": partial(fuxictr_layer, "CrossNet"),
    "FuxiCTR elementwise_product": partial(fuxictr_layer, _INNER, output="elementwise_product"),
    "FuxiCTR CrossNetMix": partial(mixture, "fuxictr.pytorch.layers", "layer_num"),
    "FuxiCTR bilinear": partial(fuxictr_layer, "BilinearInteraction"),
    "FuxiCTR bilinear, each": partial(fuxictr_layer, "BilinearInteraction", bilinear_type="field_each"),
    "FuxiCTR bilinear V2": partial(fuxictr_layer, "BilinearInteractionV2"),
    "FuxiCTR bilinear V2, all": partial(fuxictr_layer, "BilinearInteractionV2", bilinear_type="field_all"),
    "FuxiCTR DIN": partial(fuxictr_din, hidden_activations="Dice"),
    "FuxiCTR DIN, softmax": partial(fuxictr_din, use_softmax=True, dropout_rate=0.25),
    "FuxiCTR CIN": partial(fuxictr_layer, "CompressedInteractionNet"),
    "FuxiCTR CIN, one layer": partial(fuxictr_layer, "CompressedInteractionNet", cin_hidden_units=[5]),
    **_plain("FuxiCTR", fuxictr_zoo, "DeepFM NFM PNN DLRM FwFM DCN xDeepFM AFM FmFM FiGNN"),
    **_plain("FuxiCTR", fuxictr_zoo, "FFM FFMv2 ONN ONNv2 AutoInt FiBiNET"),
    "FuxiCTR AutoInt, scaled": partial(fuxictr_zoo, "AutoInt", use_scale=True, layer_norm=True),
    "FuxiCTR AFM, no attention": partial(fuxictr_zoo, "AFM", use_attention=False),
    "FuxiCTR FmFM, vectorized": partial(fuxictr_zoo, "FmFM", field_interaction_type="vectorized"),
    "FuxiCTR FiGNN, one layer": partial(fuxictr_zoo, "FiGNN", reuse_graph_layer=True, use_gru=False),
    **_plain("torch-rechub", rechub, "DeepFM AFM DCN DCNv2 FiBiNet"),
    "torch-rechub FiBiNet, each": partial(rechub, "FiBiNet", bilinear_type="field_each"),
    "torch-rechub CrossNetMix": partial(mixture, "torch_rechub.basic.layers", "num_layers"),
    "torch-rechub attention": rechub_attention,
    "torch-rechub DIN": rechub_din,
    "torch-rechub DIN, softmax": partial(rechub_din, use_softmax=True),
    "torch-rechub CIN": rechub_cin,
    "torch-rechub FFM": rechub_ffm,
    **_plain("RecBole", recbole, "FM DeepFM NFM DCN AFM xDeepFM FiGNN FFM FwFM"),
    "RecBole xDeepFM, direct": partial(recbole, "xDeepFM", direct=True),
    "RecBole inner PNN": partial(recbole, "PNN", use_inner=True),
    "RecBole outer PNN": partial(recbole, "PNN", use_outer=True),
    "RecBole FFM, mixed features": partial(recbole, "FFM", all_kinds=True, fields=_SHARED_FIELDS),
    "RecBole FwFM, shared fields": partial(recbole, "FwFM", fields=_SHARED_FIELDS),
    "RecBole KD_DAGFM": partial(recbole, "KD_DAGFM", teacher="CIN", phase="teacher_training", type="inner"),
    "RecBole AutoInt": partial(recbole, "AutoInt", dropout_probs=[0, 0.25, 0.25], has_residual=True),
    "RecBole DCNV2": partial(recbole, "DCNV2", mixed=True, structure="parallel"),
    "RecBole DIN": partial(recbole_din, return_seq_weight=False),
    "RecBole DIN, softmax": partial(recbole_din, softmax_stag=True),
    "TorchRec mixture": partial(torchrec_mixture, 4),
    "TorchRec mixture, one expert": partial(torchrec_mixture, 1),
    "TorchRec DLRM": torchrec_dlrm,
    "TorchRec VectorCrossNet": torchrec_cross,
}
