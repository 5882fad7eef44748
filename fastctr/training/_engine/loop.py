"""The training loop: epochs, validation, early stopping, PCRec and checkpoints.

An epoch is cut into stretches at each checkpoint and each validation. Each stretch seeds torch afresh from
its place in the run, and each epoch's order has a seed of its own. So a checkpoint needs no random state, and
a resumed run draws what an unbroken one would.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._validation import suggestion
from .._store.files import load_tree, save_tree
from .config import Pcrec, Training
from .learner import Learner, default_batch_size
from .metrics import baseline_of, flattened
from .report import Console, metrics_line
from .runtime import World, derived_seed, flushing_denormals, moved, seeded
from .task import Samples, Task
from .types import Metrics

_WINDOW = 64  # steps between looks at the loss, each of which waits for the device
_ONLINE_POINTS = 20  # on the curve of an online pass
# A checkpoint writes a few copies of the weights at a few hundred MB a second. With a second of training for
# each 4 MB of weights, that is a twentieth of the run.
_SMALL_MODEL, _BYTES_A_SECOND_OF_WORK = 4e6, 4e6
_BUILD, _ORDER, _STEPS = range(3)  # the random streams
_log = logging.getLogger("fastctr")


@dataclass
class Progress:
    """With the learners' states, all that a checkpoint holds."""

    epoch: int = 0  # epochs done
    step: int = 0  # batches done in the next one
    loss_sum: float = 0.0  # over the samples since the last validation
    samples: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    start: Metrics | None = None  # on the validation rows, of a model that starts trained
    monitor: str | None = None
    best_epoch: float = 0
    since_best: int = 0  # validations
    best_merit: float | None = None
    best_weights: dict[str, Tensor] | None = None
    scored: list[Tensor] = field(default_factory=list)  # by the online pass, a tensor a stretch


class Loop:
    """Trains `build()`, or two of them under `pcrec`. `checkpoint` is resumed from if it exists."""

    def __init__(
        self,
        task: Task,
        build: Callable[[], nn.Module],
        settings: Training,
        pcrec: Pcrec | None,
        world: World,
        console: Console,
        checkpoint: Path,
    ) -> None:
        self._task, self._settings, self._pcrec = task, settings, pcrec
        self._world, self._console, self._checkpoint = world, console, checkpoint
        self.batch_size = settings.batch_size or default_batch_size(task.num_samples)
        self._steps = math.ceil(task.num_samples / self.batch_size)
        self._stretch = settings.checkpoint_steps
        validations = settings.validations if "valid" in task.splits else 1
        # For each step after which it validates, the share of the epoch that is done.
        self._validated = {
            math.ceil(self._steps * n / validations): n / validations for n in range(1, validations + 1)
        }
        if settings.online:
            self._stretch = min(self._stretch, math.ceil(self._steps / _ONLINE_POINTS))
        self.learners, self.progress = [], Progress()
        for peer, ratio in enumerate([1.0, pcrec.rate_ratio] if pcrec else [1.0]):
            with seeded(task.device, settings.seed, _BUILD, peer):
                self.learners.append(Learner(task, build(), settings, settings.learning_rate * ratio, world))
        if pcrec:
            pcrec.rule().pair(*(learner.model for learner in self.learners))
        self.model, self._saved_at = self.learners[0].model, time.monotonic()

    def run(self) -> Any:
        """Train to the end. Returns the model, with the weights of its best epoch."""
        if self._world.lead(self._checkpoint.exists):
            self._resume()
        elif self._task.starts_trained and "valid" in self._task.splits:
            self._validate_start()
        while not self._finished():
            self._train_epoch()
        if self.progress.best_weights is not None:
            self.model.load_state_dict(self.progress.best_weights)
        return self.model.eval()

    def keep_best_or_constant(self) -> Any:
        """After `run`. Epoch 0 is a constant, or after a warm start the earlier model."""
        progress = self.progress
        if self._task.starts_trained:
            if progress.best_epoch == 0:
                self._warn("no epoch beat the earlier model on the validation rows, so its weights are kept")
            return self.model
        baseline = flattened(progress.history[-1].get("valid", {})).get(baseline_of(progress.monitor or ""))
        if baseline is None or progress.best_merit is None or -progress.best_merit <= baseline:
            return self.model
        with seeded(self._task.device, 0):
            constant = self._task.constant()
        if constant is None:
            self._warn("no epoch beat a constant on the validation rows, and this model cannot be made one")
        else:
            self.model.load_state_dict(constant)
            progress.best_epoch = 0
            self._warn("no epoch beat a constant on the validation rows, so every row gets the same score")
        return self.model

    def evaluate(self, split: str) -> Metrics:
        self.model.eval()
        with torch.no_grad():
            return self._world.lead(lambda: self._task.evaluate(self.model, split))

    def _finished(self) -> bool:
        done, settings = self.progress.epoch, self._settings
        epochs = 1 if settings.online else settings.epochs
        return done >= epochs or self.progress.since_best >= settings.patience

    def _train_epoch(self) -> None:
        progress, seed = self.progress, self._settings.seed
        streams = [islice(self._batches(peer), progress.step, None) for peer in range(len(self.learners))]
        peers, epoch, started = len(streams), progress.epoch, time.perf_counter()
        with self._console.bar(f"epoch {epoch + 1}", peers * progress.step, peers * self._steps) as bar:
            while progress.epoch == epoch and not self._finished():
                checkpoint = (progress.step // self._stretch + 1) * self._stretch
                stop = min(checkpoint, *(step for step in self._validated if step > progress.step))
                for peer, stream in enumerate(streams):
                    place = (peer, epoch, progress.step, self._world.rank)
                    with seeded(self._task.device, seed, _STEPS, *place), flushing_denormals():
                        loss_sum = self._train_stretch(
                            self.learners[peer], stream, range(progress.step, stop), bar
                        )
                    progress.loss_sum += loss_sum if peer == 0 else 0.0
                progress.samples += (
                    min(stop * self.batch_size, self._task.num_samples) - progress.step * self.batch_size
                )
                progress.epoch, progress.step = (epoch + 1, 0) if stop == self._steps else (epoch, stop)
                if stop in self._validated:
                    if self._pcrec:
                        self._pcrec.rule().apply(*(learner.model for learner in self.learners))
                    bar.clear()
                    self._validate(
                        progress.epoch if stop == self._steps else epoch + self._validated[stop], started
                    )
                    started = time.perf_counter()
                if stop == checkpoint or (stop == self._steps and self._world.lead(self._is_worth_saving)):
                    self._save()

    def _batches(self, peer: int) -> Iterator[Samples]:
        settings, world = self._settings, self._world
        seed = None if settings.online else derived_seed(settings.seed, _ORDER, peer, self.progress.epoch)
        return self._task.batches(self.batch_size, seed, world.rank, world.size)

    def _train_stretch(self, learner: Learner, stream: Iterator[Samples], steps: range, bar: Any) -> float:
        """Returns the sum of the samples' losses."""
        device, loss_sum, scored = self._task.device, 0.0, []
        learner.model.train()
        for start in range(0, len(steps), _WINDOW):
            window, losses, scores = steps[start : start + _WINDOW], [], []
            sizes = [min(self.batch_size, self._task.num_samples - step * self.batch_size) for step in window]
            for size in sizes:
                batch = next(stream).map(lambda part: moved(part, device))
                if self._settings.online:
                    with torch.no_grad():
                        scores.append(self._task.score(learner.model.eval(), batch))
                    learner.model.train()
                # The ranks' gradients are averaged, so each counts by its share of the batch.
                losses.append(learner.step(batch, len(batch) * self._world.size / size))
                bar.update()
            window_sum = self._checked_sum(torch.stack(losses), window, sizes)
            bar.set_postfix_str(f"loss {window_sum / sum(sizes):.4f}", refresh=False)
            loss_sum += window_sum
            if scores:
                scored.append(torch.cat(scores).cpu())
        if scored:
            self.progress.scored.append(torch.cat(self._world.gather(torch.cat(scored))))
        return loss_sum

    def _checked_sum(self, losses: Tensor, window: range, sizes: list[int]) -> float:
        values = self._world.mean(losses).tolist()
        for step, value in zip(window, values, strict=True):
            if not math.isfinite(value):
                raise FloatingPointError(
                    f"the loss is {value} at {self._console.prefix}epoch {self.progress.epoch + 1}, batch "
                    f"{step + 1} of {self._steps}: lower [training] learning_rate, or set clip_norm"
                )
        return sum(value * size for value, size in zip(values, sizes, strict=True))

    def _validate(self, epoch: float, started: float) -> None:
        progress = self.progress
        loss = progress.loss_sum / progress.samples * self._task.loss_unit
        progress.loss_sum, progress.samples = 0.0, 0
        record: dict[str, Any] = {"epoch": epoch, "loss": loss, "learning_rate": self.learners[0].rate}
        line, merit = f"epoch {epoch:.4g}: loss {loss:.4f}", None
        if "valid" in self._task.splits:
            record["valid"] = self.evaluate("valid")
            line += f", valid {metrics_line(record['valid'])}"
            merit = self._merit(record["valid"])
        progress.history.append(record)

        if merit is None and progress.best_merit is None:  # with nothing to go by, the last epoch is kept
            progress.best_epoch = epoch
        elif merit is not None and (
            progress.best_merit is None or merit > progress.best_merit + self._settings.min_delta
        ):
            self._keep_as_best(epoch, merit)
            line += ", best"
        else:
            progress.since_best += 1
            for learner in self.learners:
                learner.scale_rate(self._settings.plateau_factor)
        self._console.say(f"{line} ({time.perf_counter() - started:.1f} s)")

    def _validate_start(self) -> None:
        self.progress.start = self.evaluate("valid")
        if (merit := self._merit(self.progress.start)) is not None:
            self._keep_as_best(0, merit)
        self._console.say(f"the earlier model: valid {metrics_line(self.progress.start)}")

    def _keep_as_best(self, epoch: float, merit: float) -> None:
        progress = self.progress
        progress.best_epoch, progress.best_merit, progress.since_best = epoch, merit, 0
        weights = self.model.state_dict()
        if progress.best_weights is None:
            progress.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        else:
            for name, tensor in weights.items():
                progress.best_weights[name].copy_(tensor)

    def _merit(self, metrics: Metrics) -> float | None:
        """The monitored metric, with the sign that makes higher better."""
        progress, chosen, metrics = self.progress, self._settings.monitor, flattened(metrics)
        if chosen is not None and chosen not in metrics:
            raise ValueError(
                f"[training] monitor: there is no metric {chosen!r}: {suggestion(chosen, metrics)}"
            )
        if progress.monitor is None:
            names = [chosen, *self._task.monitors] if chosen else self._task.monitors
            progress.monitor = next((name for name in names if metrics[name] is not None), None)
            if progress.monitor not in (None, names[0]):
                self._console.say(
                    f"valid {names[0]} is undefined, so {progress.monitor} picks the best epoch"
                )
        if progress.monitor is None or (value := metrics[progress.monitor]) is None:
            return None
        return -value if progress.monitor.rpartition(".")[2] in self._task.losses else value

    def _is_worth_saving(self) -> bool:
        """A large model's checkpoint can take longer than the epoch that it would save."""
        size = sum(parameter.nbytes for parameter in self.model.parameters())
        return size < _SMALL_MODEL or time.monotonic() - self._saved_at > size / _BYTES_A_SECOND_OF_WORK

    def _save(self) -> None:
        state = {"progress": vars(self.progress), "learners": [each.state_dict() for each in self.learners]}
        self._world.lead(lambda: save_tree(self._checkpoint, state))
        self._saved_at = time.monotonic()

    def _warn(self, message: str) -> None:
        if self._world.rank == 0:
            _log.warning(message)

    def _resume(self) -> None:
        state = load_tree(self._checkpoint)
        self.progress = Progress(**state["progress"])
        for learner, saved in zip(self.learners, state["learners"], strict=True):
            learner.load_state_dict(saved)
        self._console.say(f"resuming after {self.progress.epoch} epochs and {self.progress.step} batches")
