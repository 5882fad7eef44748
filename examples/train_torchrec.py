"""Train DeepFM on a synthetic click log, with its tables sharded over the ranks by TorchRec.

    torchrun --nproc-per-node 2 examples/train_torchrec.py

It runs on the CPU, over gloo, and needs torchrec. See docs/large-tables.md.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from click_model import auc
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torch import distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from train_synthetic import FIELDS, VALUES, click_log

from fastctr import Field
from fastctr.models import DeepFM
from fastctr.models.blocks import WithoutTables

BATCH, HELD_OUT = 500, 2000
EMBED_DIM = 16
# A row is an id's embedding, then its linear weight, then padding to the multiple of 4 that TorchRec needs.
ROW_WIDTH = EMBED_DIM + 4


def start_rows(rows: Tensor) -> Tensor:
    if rows.numel():  # empty on the ranks that do not hold the table
        rows.detach().zero_()[:, :EMBED_DIM].normal_(std=0.01)
    return rows


class ShardedDeepFM(nn.Module):
    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self.names = [field.name for field in fields]
        tables = [
            EmbeddingBagConfig(
                name=field.name,
                num_embeddings=field.size,
                embedding_dim=ROW_WIDTH,
                feature_names=[field.name],
                init_fn=start_rows,
            )
            for field in fields
        ]
        self.tables = EmbeddingBagCollection(
            tables, device=torch.device("meta")
        )  # each rank allocates its own
        self.rest = WithoutTables(DeepFM, fields, embed_dim=EMBED_DIM, hidden=(32,), dropout=0.0)

    def forward(self, ids: Tensor) -> Tensor:
        """ids [B,F] -> logits [B]."""
        lengths = torch.ones(ids.numel(), dtype=torch.int32)
        pooled = self.tables(KeyedJaggedTensor(self.names, ids.T.flatten(), lengths=lengths)).to_dict()
        rows = torch.stack([pooled[name] for name in self.names], dim=1)
        return self.rest(rows[:, :, :EMBED_DIM], rows[:, :, EMBED_DIM])


def shard(fields: Sequence[Field], table_rate: float) -> DistributedModelParallel:
    """Each table goes whole to one rank, and Adagrad updates it during backward. The rest is under DDP."""
    model = ShardedDeepFM(fields)
    ranks = dist.get_world_size()
    sharder = EmbeddingBagCollectionSharder(
        fused_params={"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": table_rate, "eps": 1e-8}
    )
    places = {name: table_wise(rank=n % ranks, compute_kernel="fused") for n, name in enumerate(model.names)}
    plan = construct_module_sharding_plan(model.tables, places, sharder=sharder, device_type="cpu")
    return DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )


def train(
    model: DistributedModelParallel, batches: Iterable[tuple[Tensor, Tensor]], rate: float
) -> Iterator[float]:
    """Takes a step for each batch, of which this rank sees its share, and yields the whole batch's loss."""
    optimizer = torch.optim.Adam(model.module.rest.parameters(), lr=rate)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for ids, clicks in batches:
        share = slice(rank, len(ids) - len(ids) % ranks, ranks)  # equal shares, so that their means average
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids[share]), clicks[share])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        yield total.item() / ranks


def run(rows: int, epochs: int) -> None:
    torch.manual_seed(dist.get_rank())  # or the ranks' tables would start alike
    ids, clicks, _ = click_log(rows + HELD_OUT, seed=0)
    pieces = max(1, rows // BATCH)
    batches = list(zip(ids[:rows].tensor_split(pieces), clicks[:rows].tensor_split(pieces), strict=True))
    model = shard([Field(f"field_{n}", VALUES) for n in range(FIELDS)], table_rate=0.01)
    steps = train(model, batches * epochs, rate=1e-3)
    for epoch in range(1, epochs + 1):
        loss = sum(next(steps) for _ in batches) / len(batches)
        with torch.no_grad():  # every rank takes part in a lookup
            held_out = auc(model(ids[rows:]), clicks[rows:])
        if dist.get_rank() == 0:
            print(f"epoch {epoch}  loss {loss:.5f}  held-out AUC {held_out:.4f}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    run(rows=60_000, epochs=3)
    dist.destroy_process_group()
