"""A whole training step and the inference latency of each CTR model, beside the same one in torchfm.

make peers && python -m benchmarks.step [MODEL ...] [--profile] [--quick]
"""

import argparse
import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastctr
from fastctr.bench._measure import Call, race
from fastctr.bench._mkl import restart_with_fast_mkl
from fastctr.bench._report import figure, ratio
from fastctr.training import LazyAdam

from ._steps import compare, training_step
from ._table import Table
from .peers import load

BATCH, FIELDS = 1024, 39
LATENCY_BATCHES = (1, 64, 1024)
HIDDEN, DROPOUT = (400, 400), 0.2
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Entry:
    model: str
    options: dict[str, Any]
    peer: tuple[Any, ...] = ()  # torchfm's class, and its arguments after the field sizes
    field_size: int = 25_000
    batch: int = BATCH

    def ours(self, sparse: bool, field_size: int) -> nn.Module:
        return getattr(fastctr.models, self.model)([field_size] * FIELDS, sparse=sparse, **self.options)

    def theirs(self) -> nn.Module:
        module, name = self.peer[0].split(".")
        kind = getattr(load(f"torchfm.model.{module}"), name)
        return kind([self.field_size] * FIELDS, *self.peer[1:])


# torchfm's MLP always has batch norm, and its CIN a bias and a ReLU.
DEEP = {"embed_dim": 16, "hidden": HIDDEN, "dropout": DROPOUT, "batch_norm": True}
CIN = {"cin_sizes": (128, 128), "cin_bias": True, "cin_activation": "relu"}
AFM = {"embed_dim": 16, "attention_dim": 16, "attention_dropout": DROPOUT, "dropout": DROPOUT}
MLP, PNN = (16, HIDDEN, DROPOUT), "pnn.ProductNeuralNetworkModel"
ENTRIES = {
    "kernel-PNN": Entry("PNN", DEEP | {"product": "kernel"}, (PNN, *MLP, "outer")),
    "AFM": Entry("AFM", AFM, ("afm.AttentionalFactorizationMachineModel", 16, 16, (DROPOUT, DROPOUT))),
    "FFM": Entry("FFM", {"embed_dim": 4}, ("ffm.FieldAwareFactorizationMachineModel", 4), 2500),
    "inner-PNN": Entry("PNN", DEEP, (PNN, *MLP, "inner")),
    "XDeepFM": Entry(
        "XDeepFM", DEEP | CIN, ("xdfm.ExtremeDeepFactorizationMachineModel", *MLP, (128, 128), False)
    ),
    "NFM": Entry(
        "NFM",
        DEEP | {"interaction_dropout": DROPOUT},
        ("nfm.NeuralFactorizationMachineModel", 16, HIDDEN, (DROPOUT, DROPOUT)),
    ),
    "DeepFM": Entry("DeepFM", DEEP, ("dfm.DeepFactorizationMachineModel", *MLP)),
    "DCN": Entry("DCN", DEEP | {"cross_layers": 3}, ("dcn.DeepCrossNetworkModel", 16, 3, HIDDEN, DROPOUT)),
    "LR": Entry("LR", {}, ("lr.LogisticRegressionModel",)),
    "FM": Entry("FM", {"embed_dim": 16}, ("fm.FactorizationMachineModel", 16)),
    "DNN": Entry("DNN", DEEP, ("fnn.FactorizationSupportedNeuralNetworkModel", *MLP)),
    "WideDeep": Entry("WideDeep", DEEP, ("wd.WideAndDeepModel", *MLP)),
    "DeepCrossing": Entry("DeepCrossing", {"embed_dim": 16, "hidden": HIDDEN}),
    "ONN": Entry("ONN", DEEP | {"embed_dim": 4}, field_size=2500),
    "FiGNN": Entry("FiGNN", {"embed_dim": 16}),
    "AutoInt": Entry("AutoInt", {"embed_dim": 16}),
    "FwFM": Entry("FwFM", {"embed_dim": 16}),
    "DLRM": Entry("DLRM", DEEP),
    "FiBiNET": Entry("FiBiNET", DEEP),
    "DCNv2": Entry("DCNv2", DEEP),
    "MaskNet": Entry("MaskNet", DEEP),
    "FinalMLP": Entry("FinalMLP", DEEP),
    "FinalNet": Entry("FinalNet", DEEP),
}


def step_of(model: nn.Module, optimizer: type, field_size: int, batch: int) -> Call:
    """Each step draws new ids, evenly, so that it finds few of its rows in the caches."""
    ours = type(model).__module__.startswith("fastctr")
    criterion = functional.binary_cross_entropy_with_logits if ours else functional.binary_cross_entropy
    labels = torch.randint(2, (batch,)).float()

    def loss() -> Tensor:
        return criterion(model(torch.randint(field_size, (batch, FIELDS))), labels)

    return training_step(loss, optimizer(model.parameters()))


@torch.no_grad()
def latency(models: dict[str, nn.Module], batch: int, field_size: int) -> str:
    ids = torch.randint(field_size, (batch, FIELDS))
    calls = {name: partial(model.eval(), ids) for name, model in models.items()}
    seconds = race(calls, CPU, rounds=3, turn=0.02)
    over = f" ({seconds['torchfm'] / seconds['ours']:.1f}x)" if "torchfm" in seconds else ""
    return f"{seconds['ours'] * 1e3:.3g}{over}"


def row(name: str, entry: Entry) -> list[str]:
    size, batch = entry.field_size, entry.batch
    models = {"ours": entry.ours(True, size)} | ({"torchfm": entry.theirs()} if entry.peer else {})
    steps = {
        "lazy": step_of(models["ours"], LazyAdam, size, batch),
        "tenth": step_of(entry.ours(True, size // 10), LazyAdam, size // 10, batch),
        "dense": step_of(entry.ours(False, size), torch.optim.Adam, size, batch),
    }
    if entry.peer:
        steps["torchfm"] = step_of(models["torchfm"], torch.optim.Adam, size, batch)
    ms = {key: cost.seconds * 1e3 for key, cost in compare(steps, rounds=3).items()}
    gains = [ratio(ms["torchfm"] / ms[key] if entry.peer else None) for key in ("dense", "lazy")]
    latencies = [latency(models, min(rows, batch), size) for rows in LATENCY_BATCHES]
    return [name, *(figure(ms[key]) for key in ("dense", "lazy", "tenth")), *gains, *latencies]


def profile(name: str, entry: Entry) -> None:
    step = step_of(entry.ours(True, entry.field_size), LazyAdam, entry.field_size, entry.batch)
    race({name: step}, CPU, rounds=2)
    with torch.autograd.profiler.profile() as events:
        step()
    ranked = sorted(events.key_averages(), key=lambda event: -event.self_cpu_time_total)
    shares = (f"{e.key} {e.self_cpu_time_total / events.self_cpu_time_total:.0%}" for e in ranked[:8])
    print(f"{name}, {events.self_cpu_time_total / 1e3:.1f} ms:", ", ".join(shares), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(ENTRIES), help=", ".join(ENTRIES))
    parser.add_argument("--profile", action="store_true", help="where our step with LazyAdam spends its time")
    parser.add_argument("--quick", action="store_true", help="a batch of 4 and small tables")
    args = parser.parse_args()
    entries = {name: ENTRIES[name] for name in args.models}
    if args.quick:
        entries = {name: replace(entry, batch=4, field_size=20) for name, entry in entries.items()}
    else:
        restart_with_fast_mkl()
    torch.manual_seed(0)
    if args.profile:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
        for name, entry in entries.items():
            profile(name, entry)
        return
    heading = ["model", "Adam", "LazyAdam", "a tenth of the rows", "gain, Adam", "gain, LazyAdam"]
    table = Table([*heading, *(f"predict {batch}" for batch in LATENCY_BATCHES)])
    for name, entry in entries.items():
        print(name, file=sys.stderr)
        table.rows.append(row(name, entry))
    table.report("step", save=entries == ENTRIES)


if __name__ == "__main__":
    main()
