"""The peers' own models before and after `fastctr.accelerate`: whole training steps, then each swapped layer.

make peers && python -m benchmarks.accelerate [--only TEXT ...] [--quick]

FuxiCTR's models need FASTCTR_FUXICTR_REPO, a checkout of reczoo/FuxiCTR. A whole run saves its tables
in benchmarks/results.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fastctr
from benchmarks._steps import compare, training_step
from benchmarks._table import Table
from benchmarks.peer_models import EXAMPLES, Example, Size
from benchmarks.peers import MissingZoo
from fastctr._torch import tree_leaves, tree_map_only
from fastctr.bench._measure import Call, race
from fastctr.bench._mkl import restart_with_fast_mkl
from fastctr.bench._report import Record, figure, ratio
from fastctr.integrations._accelerate import swap_of

CPU = torch.device("cpu")
ROUNDS = 3

LARGE = Size(
    1024,
    fields=39,
    dim=16,
    rows=25_000,
    hidden=(400, 400),
    cin=(128, 128),
    attention=16,
    history=50,
    rank=32,
    dropout=0.2,
)
MEDIUM = replace(LARGE, fields=26, rows=4_000, cin=(64, 64))
FIELD_AWARE = replace(MEDIUM, dim=4, rows=1_000)
LAYER = replace(MEDIUM, rows=100, hidden=(16,))


def _names(peer: str, models: str) -> list[str]:
    return [f"{peer} {model}" for model in models.split("; ")]


STEPS = {
    **dict.fromkeys(_names("torchfm", "xDeepFM; outer PNN; AFM; inner PNN"), LARGE),
    "torchfm AutoInt": MEDIUM,
    "torchfm FFM": replace(LARGE, dim=4, rows=2_500),
    **dict.fromkeys(_names("deepctr-torch", "xDeepFM; outer PNN; AFM; inner PNN; DCN; DeepFM"), MEDIUM),
    **dict.fromkeys(_names("deepctr-torch", "DCNMix; AutoInt; FiBiNET"), MEDIUM),
    **dict.fromkeys(_names("FuxiCTR", "xDeepFM; AFM; PNN; FmFM; FiGNN; DCN; AutoInt; FiBiNET"), MEDIUM),
    **dict.fromkeys(_names("FuxiCTR", "FFMv2; ONNv2"), FIELD_AWARE),
    **dict.fromkeys(_names("torch-rechub", "DCN; DCNv2; DeepFM; FiBiNet"), MEDIUM),
    **dict.fromkeys(_names("RecBole", "xDeepFM; outer PNN; AFM; inner PNN; FiGNN; FwFM; DCN"), MEDIUM),
    **dict.fromkeys(_names("RecBole", "AutoInt; DCNV2"), MEDIUM),
    "RecBole FFM": FIELD_AWARE,
    **dict.fromkeys(_names("TorchRec", "DLRM"), MEDIUM),
}

# Between them, these examples hold every swapped layer.
LAYERS = [
    *_names("torchfm", "FM; inner PNN; outer PNN; vec kernel; num kernel; xDeepFM, split; DCN; AFM; FFM"),
    "torchfm AutoInt",
    *_names("deepctr-torch", "DeepFM; NFM; inner PNN; outer PNN; xDeepFM; DCN; AFM"),
    *_names("deepctr-torch", "CrossNetMix; AutoInt; FiBiNET; DIN"),
    *_names("FuxiCTR", "product_sum; inner_product; CIN; CrossNet; AFM; FmFM; FiGNN; FFM; FFMv2; ONN; ONNv2"),
    *_names("FuxiCTR", "CrossNetMix; AutoInt; bilinear; bilinear V2; DIN"),
    *_names("torch-rechub", "DeepFM; CIN; DCN; FFM; CrossNetMix; attention; FiBiNet; DIN"),
    *_names("RecBole", "FM; inner PNN; outer PNN; xDeepFM; KD_DAGFM; DCN; AFM; FwFM; FFM; FiGNN"),
    *_names("RecBole", "AutoInt; DCNV2; DIN"),
    *_names("TorchRec", "DLRM; VectorCrossNet; mixture"),
]


def twins(name: str, size: Size) -> dict[str, Example]:
    examples = {}
    for side in ("before", "after"):
        torch.manual_seed(0)
        examples[side] = EXAMPLES[name](size)
    fastctr.accelerate(examples["after"].model)
    return examples


def measure_step(name: str, size: Size, rounds: int) -> Record:
    steps = {
        side: training_step(
            partial(example.loss, example.model), torch.optim.Adam(example.model.parameters())
        )
        for side, example in twins(name, size).items()
    }
    costs = {side: cost._asdict() for side, cost in compare(steps, rounds).items()}
    return {"name": name, "size": asdict(size), **costs}


def arguments_of(example: Example, module: nn.Module, method: str) -> tuple[Any, Any]:
    """What a method of the model gets for the example's batch."""
    calls, bound = [], getattr(module, method)
    setattr(module, method, lambda *args, **kwargs: calls.append((args, kwargs)) or bound(*args, **kwargs))
    with torch.no_grad():
        example.model.eval()(*example.inputs)  # batch norm takes a single sample only in eval mode
    delattr(module, method)
    return tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), calls[0])


def layer_calls(module: nn.Module, method: str, arguments: tuple[Any, Any]) -> dict[str, Call]:
    call = partial(module if method == "forward" else getattr(module, method), *arguments[0], **arguments[1])
    leaves = [
        t for t in (*tree_leaves(arguments), *module.parameters()) if getattr(t, "requires_grad", False)
    ]

    def result() -> Tensor:
        found = call()
        return found["y_pred"] if isinstance(found, dict) else found

    first = result()
    grad = torch.randn_like(first)
    reached = torch.autograd.grad(first, leaves, grad, allow_unused=True)
    leaves = [leaf for leaf, found in zip(leaves, reached, strict=True) if found is not None]
    return {"forward": call, "step": lambda: torch.autograd.grad(result(), leaves, grad)}


def measure_layers(name: str, batches: tuple[int, int], rounds: int) -> Iterator[Record]:
    """Each swapped layer of an example alone: its forward with no gradients, and forward plus backward."""
    records: dict[str, Record] = {}
    for batch in batches:
        examples = twins(name, replace(LAYER, batch=batch, dim=4 if "FFM" in name or "ONN" in name else 16))
        seen = set()
        for path, module in examples["after"].model.named_modules():
            if (swap := swap_of(module)) is None or swap in seen:
                continue
            seen.add(swap)
            arguments = arguments_of(examples["after"], module, swap.method)
            start = time.perf_counter()
            sides = {
                side: layer_calls(example.model.eval().get_submodule(path), swap.method, arguments)
                for side, example in examples.items()
            }
            turns = rounds if time.perf_counter() - start < 0.25 else 1  # long calls vary little
            layer = type(module).__name__ + ("" if swap.method == "forward" else f".{swap.method}")
            record = records.setdefault(layer, {"name": name, "layer": layer, "seconds": {}})
            for mode in ("forward", "step"):
                with torch.set_grad_enabled(mode == "step"):
                    seconds = race({side: calls[mode] for side, calls in sides.items()}, CPU, turns)
                record["seconds"][f"{mode}, B = {batch}"] = seconds
    yield from records.values()


def step_table(records: list[Record]) -> Table:
    rows = []
    for record in records:
        size, before, after = record["size"], record["before"], record["after"]
        rows.append(
            [
                *record["name"].split(" ", 1),
                f"{size['fields']} x {size['dim']}, {size['fields'] * size['rows']:,} rows",
                *(figure(1e3 * side["seconds"]) for side in (before, after)),
                ratio(before["seconds"] / after["seconds"]),
                *(figure(side["peak_bytes"] / 1e6) for side in (before, after)),
            ]
        )
    heading = ["peer", "model", "F x D", "before ms", "after ms", "gain", "before peak MB", "after peak MB"]
    return Table(heading, rows, text_columns=3)


def layer_table(records: list[Record]) -> Table:
    rows = [
        [record["name"], f"`{record['layer']}`"]
        + [ratio(seconds["before"] / seconds["after"]) for seconds in record["seconds"].values()]
        for record in records
    ]
    return Table(["from", "layer", *records[0]["seconds"]], rows, text_columns=2)


def collect(names: list[str], measure: Callable[[str], list[Record]]) -> list[Record]:
    records = []
    for name in names:
        print(name, file=sys.stderr)
        try:
            records += measure(name)
        except MissingZoo as error:
            print(f"  skipped: {error}", file=sys.stderr)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help='such as RecBole, or "torchfm FFM"'
    )
    parser.add_argument("--quick", action="store_true", help="one round, a batch of 8 and small tables")
    options = parser.parse_args()
    steps, layers = ([n for n in names if any(t in n for t in options.only)] for names in (STEPS, LAYERS))
    if not steps and not layers:
        parser.error(f"--only matches none of: {'; '.join(dict.fromkeys([*STEPS, *LAYERS]))}")
    rounds, batch = (1, 8) if options.quick else (ROUNDS, LARGE.batch)
    smaller = {"batch": batch, "rows": 100} if options.quick else {}

    if not options.quick:
        restart_with_fast_mkl()
    save = not options.quick and options.only == [""]
    if records := collect(steps, lambda name: [measure_step(name, replace(STEPS[name], **smaller), rounds)]):
        print(f"A training step with Adam, at B = {batch}:\n")
        step_table(records).report("accelerate_steps", save=save)
    if records := collect(layers, lambda name: list(measure_layers(name, (1, batch), rounds))):
        print("\nThe gain of each swapped layer alone:\n")
        layer_table(records).report("accelerate_layers", save=save)


if __name__ == "__main__":
    main()
