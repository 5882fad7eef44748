"""FSDP2 and TorchRec on two gloo ranks, against one process. As a module: one of the ranks."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional

import fastctr
from benchmarks.peers import FOLDER, MissingPeer, load
from fastctr import Field, models

from .ctr.variants import BY_NAME

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[2]
CTR = [
    "DeepFM",
    "FFM",
    "PNN-concat",
    "PNN-factorized",
    "PNN-kernel",
    "AFM",
    "DCN",
    "XDeepFM",
    "FiGNN",
    "FiBiNET-field",
    "DIN",
]
SHARDED = [*CTR, "WideDeep", "ONCF"]  # ONCF has cin_layer
FIELDS = [Field("user", 11), Field("item", 7), Field("site", 3)]
TABLE_RATE, RATE = 0.1, 0.01


def model_and_inputs(name):
    torch.manual_seed(0)
    if name == "ONCF":
        return models.ONCF(5, 6, embed_dim=4, init_std=0.5).double(), (
            torch.randint(5, (8,)),
            torch.randint(6, (8,)),
        )
    return BY_NAME[name].scrambled(), BY_NAME[name].inputs(8)


def descend(model, inputs, share=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(*(t if t is None else t[share] for t in inputs)).sin().mean().backward()
        optimizer.step()


def under_fsdp(name):
    from torch.distributed.fsdp import fully_shard

    model, inputs = model_and_inputs(name)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in list(model.modules()):
        if isinstance(module, nn.Embedding):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    descend(model, inputs, slice(dist.get_rank(), None, 2))
    return {key: parameter.detach().full_tensor() for key, parameter in model.named_parameters()}


def click_batches():
    generator = torch.Generator().manual_seed(0)
    ids = torch.stack([torch.randint(field.size, (64,), generator=generator) for field in FIELDS], dim=1)
    return list(zip(ids.split(16), torch.rand(64, generator=generator).round().split(16), strict=True))


def as_ordinary(sharded, embed_dim):
    """The state_dict of the ordinary DeepFM that has the same numbers."""
    state, tables = sharded.state_dict(), []
    for field in FIELDS:
        tables.append(torch.zeros(field.size, embed_dim + 4))
        for shard in state[f"tables.embedding_bags.{field.name}.weight"].local_shards():
            tables[-1].copy_(shard.tensor)
    rows = torch.cat(tables)
    dist.all_reduce(rows)
    rest = {key: tensor.clone() for key, tensor in sharded.module.rest.model.state_dict().items()}
    return rest | {"embedding.weight": rows[:, :embed_dim], "linear.table.weight": rows[:, embed_dim, None]}


def under_torchrec():
    import train_torchrec as example

    torch.manual_seed(dist.get_rank())
    model = example.shard(FIELDS, TABLE_RATE)
    before = as_ordinary(model, example.EMBED_DIM)
    losses = list(example.train(model, click_batches(), RATE))
    return before, losses, as_ordinary(model, example.EMBED_DIM)


def rank(folder):
    dist.init_process_group("gloo")
    results = {name: under_fsdp(name) for name in SHARDED}
    with contextlib.suppress(MissingPeer):
        load("torchrec")
        results["torchrec"] = under_torchrec()
        sys.modules["train_torchrec"].run(rows=1001, epochs=1)
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each rank found, and what they printed. They get torchrun's variables, but start sooner."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(str, [Path(fastctr.__file__).parents[1], ROOT, ROOT / "examples"])),
        "WORLD_SIZE": "2",
    }
    with (folder / "log").open("a") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, folder],
                env=environment | {"RANK": n},
                stdout=log,
                stderr=log,
            )
            for n in "01"
        ]
    try:
        codes = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    printed = (folder / "log").read_text()
    assert codes == [0, 0], printed
    return [torch.load(folder / f"{n}.pt") for n in "01"], printed


def test_the_sharded_models_use_every_op():
    used = {"cin_layer"}.union(*(BY_NAME[name].ops for name in CTR))
    assert used == set(fastctr.ops.__all__)


@pytest.mark.parametrize("name", SHARDED)
def test_fsdp_matches_one_process(name, ranks):
    model, inputs = model_and_inputs(name)
    descend(model, inputs)
    for results in ranks[0]:
        torch.testing.assert_close(results[name], dict(model.named_parameters()), rtol=1e-10, atol=1e-12)


def test_the_torchrec_example_matches_the_ordinary_model_in_one_process(ranks):
    (first, second), printed = ranks
    if "torchrec" not in first and not os.environ.get("FASTCTR_REQUIRE_PEERS"):
        pytest.skip(f"torchrec is not in {FOLDER}: run `make peers`")
    torch.testing.assert_close(first["torchrec"], second["torchrec"], rtol=0, atol=0)
    before, losses, after = first["torchrec"]
    model = models.DeepFM(FIELDS, embed_dim=16, hidden=(32,), dropout=0.0)
    model.load_state_dict(before)
    tables = list(model.embedding_parameters())
    optimizers = [
        torch.optim.Adagrad(tables, lr=TABLE_RATE, eps=1e-8),
        torch.optim.Adam([p for p in model.parameters() if p not in set(tables)], lr=RATE),
    ]
    for (ids, clicks), found in zip(click_batches(), losses, strict=True):
        model.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(model(ids), clicks)
        assert found == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(after, dict(model.state_dict()))
    assert printed.count("held-out AUC") == 1


if __name__ == "__main__":
    rank(Path(sys.argv[1]))
