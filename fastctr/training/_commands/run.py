"""The stages of `train`: the job, the hold on its folder, the training and the publishing."""

import dataclasses
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from pyarrow import RecordBatchReader
from torch import nn

from .._classes import is_built_in, model_class, saved_class
from .._engine.config import read_config
from .._engine.loop import Loop
from .._engine.report import Console, draw_curves
from .._engine.runtime import World, joined, pick_device
from .._engine.task import Job, Saved, Task
from .._engine.types import ConfigSource, Source
from .._store.files import save_tensors, write_json
from .._store.folder import WEIGHTS, Folder
from .._tasks import task_class
from .identity import job_identity, starts_in_place


def make_job(
    model: str | type,
    sources: tuple[Source, Source | None, Source | None],
    init: str | os.PathLike[str] | None,
    config: ConfigSource,
    overrides: Mapping[str, Mapping[str, Any]],
) -> Job:
    """Raises for all that is wrong with the settings, before any data is read."""
    kind, earlier = model_class(model), None
    if init is not None:
        earlier = Saved(Path(init), *Folder(init).open())
        saved_class(earlier.manifest, kind, init)
    settings = read_config(config, task_class(kind).base_config(kind, earlier), **overrides)
    pick_device(settings.training.device)
    # A stream of Arrow batches can be read only once.
    data, valid, test = (x.read_all() if isinstance(x, RecordBatchReader) else x for x in sources)
    job = Job(kind, settings, data, valid, test, earlier)
    task_class(kind).check(job)
    return job


def run_job(job: Job, out: Path, overwrite: bool, quiet: bool) -> dict[str, Any]:
    folder, device = Folder(out), pick_device(job.config.training.device)
    with joined(device, job.config.model.get("sparse", False)) as world, ExitStack() as stack:
        console = Console(quiet or world.rank > 0)
        identity = world.lead(lambda: job_identity(job, out))
        world.lead(lambda: stack.enter_context(folder.held()))
        in_place = starts_in_place(job, out)
        if manifest := world.lead(lambda: folder.finished(identity, overwrite, may_replace=in_place)):
            console.say(f"{folder.path} already holds the model of these data and settings")
            results = manifest["metrics"]
        else:
            if in_place and not overwrite and identity["the training data"] in _days_learned(job):
                raise ValueError(
                    f"the model in {out} has learned from these rows already. To learn from them again, "
                    "pass --overwrite (in Python, overwrite=True), or choose another folder"
                )
            with _dropping_locals_on_failure():
                if not world.lead(lambda: folder.resume(identity, overwrite, console.say)):
                    world.lead(lambda: folder.start(identity, lambda path: _prepare(job, path, console)))
                results = _train_and_publish(job, identity, folder, device, world, console)
            world.gather(None)  # waits until no rank maps the data
        world.lead(lambda: _conclude(folder, identity, results))
    return results


def _days_learned(job: Job) -> list[str]:
    """The digests of the training data of the warm starts that led to the earlier model."""
    return [] if job.earlier is None else job.earlier.manifest.get("days", [])


@contextmanager
def _dropping_locals_on_failure() -> Iterator[None]:
    """A traceback keeps its frames' variables, and with them mappings of files that are about to go."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _prepare(job: Job, data: Path, console: Console) -> None:
    job = _with_copy_in(job, data)
    if job.earlier is not None:
        Folder(job.earlier.folder).copy_model(job.earlier.manifest, job.earlier.root)
    task_class(job.model).prepare(job, data, console.say)


def _with_copy_in(job: Job, data: Path) -> Job:
    """A warm start works from a copy of the earlier model, so that the run never needs that folder again."""
    if job.earlier is None:
        return job
    return dataclasses.replace(job, earlier=dataclasses.replace(job.earlier, root=data / "earlier"))


def _train_and_publish(
    job: Job, identity: dict[str, Any], folder: Folder, device: torch.device, world: World, console: Console
) -> dict[str, Any]:
    task = task_class(job.model)(_with_copy_in(job, folder.data), folder.data, device)
    try:
        model, results = _fit(task, folder, world, console)
        manifest = {
            "model": job.model.__name__,
            "own_class": not is_built_in(job.model),
            "config": job.config.tables(),
            "job": identity,
            "days": [] if job.earlier is None else [*_days_learned(job), identity["the training data"]],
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

    with torch.no_grad():
        results: dict[str, Any] = {"model": name, **world.lead(lambda: task.results(model))}
    if config.training.online:
        results |= world.lead(lambda: _online_results(task, progress.scored))
    if progress.start is not None:
        results["start"] = progress.start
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
