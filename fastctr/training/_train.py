"""`train`: from files to a model folder."""

import dataclasses
import json
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._config import ConfigSource, read_config
from ._files import save_tensors, write_json
from ._folder import WEIGHTS, Folder
from ._loop import Loop
from ._report import Console, draw_curves
from ._runtime import World, joined, pick_device, require_extra
from ._task import Job, Source, Task, model_class, task_class


def train(
    data: Source,
    *,
    model: str,
    out: str | os.PathLike[str],
    label: str | None = None,
    valid: Source | None = None,
    test: Source | None = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    seed: int | None = None,
    epochs: int | None = None,
    device: str | None = None,
    config: ConfigSource = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train a model, keep its best epoch in the folder `out`, and return what `out/metrics.json` holds.

    The same call resumes a run that was cut short. Under torchrun, every rank makes it.

    Args:
        data, valid, test: what `fastctr.data.read` takes. A missing `valid` or `test` is split from `data`.
        model: the name of a class in `fastctr.models`, in any letter case.
        label: the column that a CTR model predicts.
        user, item, time: the columns that a matching model reads.
        seed, epochs, device: as in the config's [training].
        config: a TOML file, or a dict of the same tables. The arguments above take precedence.
        overwrite: replace another model in `out`, or a damaged one, once the new one is complete.
        quiet: print nothing.

    Raises:
        ValueError: for bad data or settings, or a folder that holds another model or a damaged file.
        FloatingPointError: if the loss or a score is not finite.
    """
    require_extra("matplotlib", "pyarrow", "safetensors", "sklearn", "tqdm")
    from pyarrow import RecordBatchReader

    family = model_class(model)
    settings = read_config(
        config,
        task_class(family).base_config(family),
        data={"label": label, "user": user, "item": item, "time": time},
        training={"seed": seed, "epochs": epochs, "device": device},
    )
    # A stream of Arrow batches can be read only once.
    data, valid, test = (x.read_all() if isinstance(x, RecordBatchReader) else x for x in (data, valid, test))
    job, folder = Job(family, settings, data, valid, test), Folder(out)
    where = pick_device(settings.training.device)
    task_class(family).check(job)

    with joined(where, settings.model.get("sparse", False)) as world, ExitStack() as stack:
        console = Console(quiet or world.rank > 0)
        identity = world.lead(lambda: _identity(job))
        world.lead(lambda: stack.enter_context(folder.held()))
        if manifest := world.lead(lambda: folder.finished(identity, overwrite)):
            console.say(f"{folder.path} already holds the model of these data and settings")
            results = manifest["metrics"]
        else:
            with _dropping_locals_on_failure():
                if not world.lead(lambda: folder.resume(identity, overwrite, console.say)):
                    prepare = task_class(family).prepare
                    world.lead(lambda: folder.start(identity, lambda path: prepare(job, path, console.say)))
                results = _run(job, identity, folder, where, world, console)
            world.gather(None)  # waits until no rank maps the data
        world.lead(lambda: _conclude(folder, identity, results))
    return results


@contextmanager
def _dropping_locals_on_failure() -> Iterator[None]:
    """A traceback keeps its frames' variables, and with them mappings of files that are about to go."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _run(
    job: Job, identity: dict[str, Any], folder: Folder, device: torch.device, world: World, console: Console
) -> dict[str, Any]:
    """Train on the folder's data, publish the model, and let go of the data."""
    task = task_class(job.model)(job, folder.data, device)
    try:
        model, results = _fit(task, folder, world, console)
        manifest = {
            "model": job.model.__name__,
            "config": job.config.tables(),
            "job": identity,
            "metrics": results,
        }
        world.lead(lambda: folder.publish(manifest, lambda path: _write(path, task, model)))
    finally:
        task.release()
    return results


def _fit(task: Task, folder: Folder, world: World, console: Console) -> tuple[nn.Module, dict[str, Any]]:
    name, config = task.job.model.__name__, task.job.config

    def pretrain(stage: str, build: Callable[[], nn.Module], **changes: Any) -> nn.Module:
        settings = dataclasses.replace(
            task.settings(), **{"epochs": config.training.pretrain_epochs, **changes}
        )
        prefixed, checkpoint = Console(console.quiet, f"{stage} "), folder.checkpoint(f"pretrain-{stage}")
        return Loop(task, build, settings, None, world, prefixed, checkpoint).run()

    loop = Loop(task, task.build, task.settings(), config.pcrec, world, console, folder.checkpoint("main"))
    size = sum(parameter.numel() for parameter in loop.model.parameters())
    console.say(
        f"{name}: {size:,} parameters, {task.num_samples:,} samples in batches of {loop.batch_size:,}, "
        f"on {task.device}" + (f" in {world.size} processes" if world.size > 1 else "")
    )
    if "valid" not in task.splits and not config.training.online:
        console.say(f"with no validation rows, all {config.training.epochs} epochs run and the last is kept")
    if config.training.pretrain_epochs:
        start = task.pretrain(pretrain)
        for learner in loop.learners:
            start(learner.model)
    loop.run()
    model, progress = loop.keep_best_or_constant(), loop.progress

    results: dict[str, Any] = {"model": name, **{split: loop.evaluate(split) for split in task.splits}}
    results |= world.lead(lambda: task.plots(model))
    if config.training.online:
        results |= world.lead(lambda: _online_results(task, progress.scored))
    return model, results | {
        "monitor": progress.monitor,
        "best_epoch": progress.best_epoch,
        "batch_size": loop.batch_size,
        "history": progress.history,
    }


def _online_results(task: Task, scored: list[torch.Tensor]) -> dict[str, Any]:
    history, rows = [], 0
    for part in scored:
        rows += len(part)
        history.append({"rows": rows, "online": task.measure(part)})
    return {"online": task.measure(torch.cat(scored)), "online_history": history}


def _write(path: Path, task: Task, model: nn.Module) -> None:
    task.save(path)
    save_tensors(path / WEIGHTS, model.state_dict())


def _conclude(folder: Folder, identity: dict[str, Any], results: dict[str, Any]) -> None:
    write_json(folder.metrics, results)
    draw_curves(folder.curves, results)
    folder.end(identity)


def _identity(job: Job) -> dict[str, Any]:
    """All that makes two jobs the same, under names that a message can give. No default is part of it."""
    from ._sources import digest

    identity: dict[str, Any] = {"the model": job.model.__name__}
    for name, source in (("training", job.data), ("validation", job.valid), ("test", job.test)):
        identity[f"the {name} data"] = None if source is None else digest(source)
    identity["[pcrec]"] = "pcrec" in job.config.given
    for name, table in job.config.given.items():
        identity |= {f"[{name}] {key}": value for key, value in table.items() if key != "device"}
    return json.loads(json.dumps(identity))
