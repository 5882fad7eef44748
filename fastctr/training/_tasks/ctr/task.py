"""Training a CTR model: its batches, its loss and its recipe."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....data import Encoded, Features
from ....models import FM
from ....models._field import row_counts
from ....models._model import evaluating
from ....models.blocks import Criterion
from ..._classes import (
    built,
    check_options,
    defaults,
    fixed_num_labels,
    has_nested_labels,
    is_built_in,
    options_of,
    recipe_of,
)
from ..._engine.config import Config, Training, section
from ..._engine.task import LARGE_TABLE, Fit, Job, Samples, Saved, Task
from ..._engine.trained import Trained
from ..._engine.types import Metrics, Say
from ..._store.files import read_json
from . import warm_start
from .base_rate import make_constant, shift_outputs
from .prepare import ORDER, PLAN, prepare
from .saved import Blueprint
from .scoring import all_outputs, loss_of, outputs_of, same_outputs
from .trained import TrainedCTR
from .truth import Truth

_OWN_OPTIMISER = {"optimizer", "learning_rate", "l1", "l2"}  # keys that were not chosen for the recipe's
_ROWS_PER_VALIDATION = 150_000
_LEAST_GAIN = 3e-4  # of a constant's loss: on a large file, a smaller gain is not worth the wait


@dataclass(frozen=True)
class Impressions(Samples):
    """A model's inputs, what its outputs should be, weights whose mean is 1, and the rows' numbers."""

    ids: Tensor
    values: Tensor | None
    dense: Tensor | None
    targets: Tensor
    weights: Tensor | None
    rows: Tensor


class CTRTask(Task):
    @classmethod
    def base_config(cls, model: type, earlier: Saved | None) -> dict[str, Any]:
        return {} if earlier is None else warm_start.inherited_config(earlier)

    @classmethod
    def check(cls, job: Job) -> None:
        name, config, data = job.model.__name__, job.config, job.config.data
        check_options(job.model, config.model, reserved=["num_dense", "num_labels"])
        section(Features, config.features, "features")
        monitors = ["pearson", "rmse"]
        if not data.regression:
            monitors = ["auc", *["gauc"] * (data.group is not None), "log_loss", *monitors]
        _check_labels(job)
        monitor = config.training.monitor
        if monitor is not None and len(data.labels()) > 1:
            monitor = monitor.rpartition(".")[2]  # "buy.auc" is that of one label
        can_start_from_fm = getattr(job.model, "_starts_from_fm", False)
        for wrong, problem in (
            (data.user is not None, f"--user is for matching models, and {name} is a CTR model"),
            (data.item is not None, f"--item is for matching models, and {name} is a CTR model"),
            (config.matching, f"[matching] is for matching models, and {name} is a CTR model"),
            (
                config.training.pretrain_epochs
                and not (can_start_from_fm and "embed_dim" in options_of(job.model, config.model)),
                f"[training] pretrain_epochs starts a model from an FM, which {name} cannot use",
            ),
            (
                monitor not in (None, *monitors),
                f"[training] monitor must be one of {', '.join(monitors)}, got {config.training.monitor!r}",
            ),
            (data.regression and data.group is not None, "a regression has no gauc, so it takes no group"),
            (
                data.regression
                and {data.negative_rate, data.valid_negative_rate, data.test_negative_rate} - {1, None},
                "a regression has no negatives, so no negative_rate",
            ),
            (
                data.time is not None and data.split == "random",
                'time holds out the latest rows, so it does not go with [data] split = "random"',
            ),
        ):
            if wrong:
                raise ValueError(problem)
        try:
            inspect.signature(job.model.forward).bind("self", "ids", "values", "dense")  # type: ignore[attr-defined]
        except TypeError:
            raise ValueError(f"{name} must have a method forward(self, ids, values, dense)") from None
        if job.earlier is not None:
            warm_start.check_settings(job, job.earlier)

    @classmethod
    def prepare(cls, job: Job, folder: Path, say: Say) -> None:
        prepare(job, folder, say)

    def __init__(self, job: Job, folder: Path, device: torch.device) -> None:
        super().__init__(job, folder, device)
        self._blueprint, plan = Blueprint.load(folder, job.config.data.regression), read_json(folder / PLAN)
        self._options, self._targets = self._blueprint.options, self._blueprint.targets
        sized = zip(self._blueprint.encoder.fields, plan["slots"], strict=True)
        self._fields = [dataclasses.replace(field, slots=count) for field, count in sized]
        self._vocabulary_slots = np.array(plan["with_unknown"], np.int64)
        self.starts_trained = plan["starts_trained"]

        self.splits = [split for split in ("valid", "test") if (folder / split).exists()]
        self._data = {split: Encoded.open(folder / split) for split in ("train", *self.splits)}
        self._truth = {split: Truth.open(folder / split) for split in self._data}
        weights = self._truth["train"].weights
        self._mean_weight = None if weights is None else weights.mean()
        self.num_samples = len(self._data["train"])
        self.monitors = ["rmse" if self._targets.regression else "log_loss"]
        self.loss_unit = self._targets.loss_unit()

        # Adagrad with no penalty takes the same steps either way. NCCL does not sum sparse gradients.
        large = sum(row_counts(self._fields)) >= LARGE_TABLE and device.type == "cpu"
        is_free = "sparse" in self._options and "sparse" not in job.config.model
        if large and is_free and self.settings().table_learning_rate:
            self._options["sparse"] = True

    def settings(self) -> Training:
        config, recipe = self.job.config, recipe_of(self.job.model)
        given, chosen = config.given["training"], dict[str, Any]()
        if not _OWN_OPTIMISER & given.keys():
            chosen |= {"table_learning_rate": recipe.table_rate, "learning_rate": recipe.rate}
            # These count in epochs for a user who gives them.
            if not (config.pcrec or config.training.online or {"patience", "plateau_factor"} & given.keys()):
                validations = min(max(self.num_samples // _ROWS_PER_VALIDATION, 1), 4)
                chosen |= {"validations": validations, "patience": 2 if validations > 1 else 8}
                if validations > 1 and config.training.monitor is None:
                    chosen["min_delta"] = _LEAST_GAIN * self._targets.constant_loss()
            chosen["batch_size"] = min(max(2 ** (self.num_samples // 64).bit_length() // 2, 32), 2048)
        return dataclasses.replace(
            config.training, **{key: x for key, x in chosen.items() if key not in given}
        )

    def build(self) -> nn.Module:
        if is_built_in(self.job.model):  # a user's class may need real tensors to be built
            self._require_memory()
        model, earlier = self._new_model(), self.job.earlier
        if not is_built_in(self.job.model):
            self._require_all_saved(model)
        if not self.starts_trained or earlier is None:
            return self._at_base_rate(model)
        before = Blueprint.load(earlier.root, self._targets.regression)
        warm_start.take_weights(model, self._fields, before, earlier)
        return model

    def constant(self) -> dict[str, Tensor] | None:
        model = self._new_model()
        is_constant = make_constant(model, self._sample_outputs(model), self._targets.constant_outputs())
        return model.state_dict() if is_constant else None

    def pretrain(self, fit: Fit) -> Callable[[Any], None]:
        options = {key: self._options[key] for key in defaults(FM) if key in self._options}
        fm = fit("FM", lambda: self._at_base_rate(FM(self._fields, **options)))
        return lambda model: model.init_from_fm(fm)

    def batches(self, batch_size: int, seed: int | None, rank: int, world_size: int) -> Iterator[Impressions]:
        """Some ids are hidden, so that the unknown id is trained even where every value is common."""
        rate, slots = self.job.config.training.unknown_rate, self._vocabulary_slots
        rate = min(0.01, 2000 / self.num_samples) if rate is None else rate
        random = np.random.default_rng([seed or 0, 1])
        by_time = np.load(self.folder / ORDER) if (self.folder / ORDER).exists() else None
        for rows in self._data["train"]._order(batch_size, seed):
            batch = self._impressions(rows if by_time is None else by_time[rows])
            if seed is not None and len(slots):
                count = random.binomial(len(rows) * len(slots), rate)
                hidden = random.integers(len(rows), size=count)
                batch.ids.numpy()[hidden, random.choice(slots, count)] = 0
            yield batch if world_size == 1 else batch.map(lambda part: part.tensor_split(world_size)[rank])

    def loss(self, model: Any, batch: Impressions) -> Tensor:
        data = self.job.config.data
        criterion = Criterion(batch.targets, batch.weights, data.regression, data.negative_rate)
        with ExitStack() as stack:
            if len(batch) <= 1:  # too few for statistics of their own, so the running ones serve
                for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm1d)):
                    stack.enter_context(evaluating(norm))
            return loss_of(model, criterion, batch.ids, batch.values, batch.dense)

    def evaluate(self, model: Any, split: str) -> Metrics:
        return self._targets.metrics(self._outputs(model, split), self._truth[split])

    def results(self, model: Any) -> dict[str, Any]:
        outputs = {split: self._outputs(model, split) for split in self.splits}
        results: dict[str, Any] = {
            split: self._targets.metrics(outputs[split], self._truth[split]) for split in self.splits
        }
        for split in self.splits[:1]:
            results["calibration_curve"] = self._targets.calibration_curve(outputs[split], self._truth[split])
        return results

    def score(self, model: Any, batch: Impressions) -> Tensor:
        outputs = outputs_of(model, len(self._targets), batch.ids, batch.values, batch.dense)
        return torch.column_stack([outputs.double(), batch.rows.double()])

    def measure(self, scored: Tensor) -> Metrics:
        outputs, rows = scored[:, :-1], scored[:, -1]
        truth = self._truth["train"].take(rows.long().numpy())
        return self._targets.metrics(
            outputs.numpy(), truth.before_sampling(self.job.config.data.negative_rate)
        )

    def save(self, folder: Path) -> None:
        self._blueprint.save(folder)

    def release(self) -> None:
        self._data.clear()
        self._truth.clear()

    @classmethod
    def restore(cls, model: type, config: Config, folder: Path) -> Trained:
        return TrainedCTR(model, Blueprint.load(folder, config.data.regression), config.data)

    def _outputs(self, model: Any, split: str) -> np.ndarray:
        return all_outputs(model, len(self._targets), [self._data[split]])

    def _impressions(self, rows: np.ndarray) -> Impressions:
        inputs, truth = self._data["train"]._take(rows), self._truth["train"]
        targets, weights = self._targets.wanted_outputs(truth.labels[rows]), None
        if truth.weights is not None:
            weights = torch.from_numpy(truth.weights[rows] / self._mean_weight).float()
        return Impressions(
            inputs.ids,
            inputs.values,
            inputs.dense,
            torch.from_numpy(targets),
            weights,
            torch.from_numpy(rows),
        )

    def _new_model(self) -> nn.Module:
        model = built(self.job.model, self._fields, options=self._options)
        if any(map(nn.parameter.is_lazy, model.parameters())):  # which take their shapes from a first call
            with torch.no_grad(), evaluating(model):
                self._sample_outputs(model)()
        return model

    def _require_all_saved(self, model: nn.Module) -> None:
        """`load` builds the class again, with other random numbers, and gives it the `state_dict` alone."""
        with torch.random.fork_rng([]):
            again = self._new_model()
            again.load_state_dict(model.state_dict())
            is_saved = same_outputs(model, again, self._blueprint.encoder)
        if not is_saved:
            raise ValueError(
                f"{type(model).__name__} would give other scores once it is loaded, since its state_dict "
                "lacks something that they depend on: keep random tensors with register_buffer and layers in "
                "an nn.ModuleList, and draw no random numbers in eval mode"
            )

    def _at_base_rate(self, model: nn.Module) -> nn.Module:
        shift_outputs(model, self._sample_outputs(model), self._targets.constant_outputs())
        return model

    def _sample_outputs(self, model: nn.Module) -> Callable[[], Tensor]:
        sample = next(self._data["train"].batches(256, seed=0))
        return partial(outputs_of, model, len(self._targets), sample.ids, sample.values, sample.dense)

    def _require_memory(self) -> None:
        with torch.device("meta"):
            needed = sum(parameter.nbytes for parameter in self._new_model().parameters())
        if 3 * needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise ValueError(
                f"the model takes {needed / 1e9:,.1f} GB, training takes three times that or more, and this "
                f"machine has {memory / 1e9:,.1f} GB: lower embed_dim, or hash columns into fewer buckets"
            )


def _check_labels(job: Job) -> None:
    """Raises unless the model and the settings suit the number of labels."""
    name, data, wanted = job.model.__name__, job.config.data, fixed_num_labels(job.model)
    count = len(data.labels())
    if wanted == 1 and count > 1:
        raise ValueError(
            f"{name} predicts one label, got {count}: for several, use MMoE, ESMM or a class of your own "
            "that takes num_labels"
        )
    if wanted not in (None, count):
        raise ValueError(
            f"{name} predicts {wanted} labels, so label must name {wanted} columns, got {data.label!r}"
        )
    if data.regression and has_nested_labels(job.model):
        raise ValueError(f"{name} takes labels of 0 or 1, so it does not go with [data] regression")
    if count > 1 and {data.negative_rate, data.valid_negative_rate, data.test_negative_rate} - {1, None}:
        raise ValueError(
            "[data] negative_rate needs one label: with several, give the rows that stand for dropped ones "
            "that much more weight, in a column that you name as weight"
        )
    if count > 1 and job.config.training.pretrain_epochs:
        raise ValueError("[training] pretrain_epochs trains an FM, which predicts only one label")
