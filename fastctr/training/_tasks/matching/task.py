"""Training a matching model: its rows, its negatives and its pre-training."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....data import read
from ....models.matching import Interactions
from ....models.matching._base import MatchingModel
from ..._classes import built, check_options, options_of, recipe_of
from ..._engine.config import Config, Data
from ..._engine.report import metrics_line
from ..._engine.task import LARGE_TABLE, Fit, Job, Samples, Saved, Task
from ..._engine.types import Metrics, Say
from ..._store.damage import blaming
from ..._store.files import read_json, write_json
from .choices import ChoiceTable
from .log import UNKNOWN, HeldOut, Log, leave_out, previous_items, sorted_by_item, without_repeats
from .ranking import context
from .settings import Matching
from .trained import Recommender

_BLOCK = 1 << 16  # samples whose negatives are drawn at a time
_SETTINGS = "matching.json"
_EARLIER = {"valid": ["train"], "test": ["train", "valid"]}
_MAX_SAMPLE = 10_000
_log = logging.getLogger("fastctr")


@dataclass(frozen=True)
class Comparisons(Samples):
    """Each user's item, the items that it should beat, and the item before it or UNKNOWN."""

    users: Tensor
    items: Tensor
    negatives: Tensor
    previous: Tensor


class MatchingTask(Task):
    @classmethod
    def base_config(cls, model: type, earlier: Saved | None) -> dict[str, Any]:
        return {"training": {"learning_rate": recipe_of(model).rate}}

    @classmethod
    def check(cls, job: Job) -> None:
        name, config, data = job.model.__name__, job.config, job.config.data
        check_options(job.model, config.model, reserved=["num_items", "neighbours"])
        options = options_of(job.model, config.model)
        matching = Matching.of(config)
        model = _blank(job.model, (1, 1), options, matching)
        columns = [column for column in (data.user, data.item, data.time, matching.rating) if column]
        for wrong, problem in (
            (
                data.user is None or data.item is None,
                "is a matching model: name the columns with --user and --item",
            ),
            (len(set(columns)) < len(columns), f"needs a different column for each role, got {columns}"),
            (
                data.label is not None or data.positive is not None or data.regression,
                "takes no label: every row is a choice, unless [matching] rating and min_rating pick some",
            ),
            (
                data.weight is not None or data.group is not None or data.negative_rate < 1,
                "is a matching model: weight, group and negative_rate are for CTR models",
            ),
            (job.earlier, "is a matching model: a warm start is for CTR models"),
            (config.features, "reads only ids, so [features] does not apply"),
            (
                matching.sample != "all" and matching.sample > _MAX_SAMPLE,
                f'samples at most {_MAX_SAMPLE:,} items: lower [matching] sample, or set it to "all"',
            ),
            (config.training.online, "has no online pass"),
            (
                data.split is not None
                or data.valid_fraction not in (0, Data.valid_fraction)
                or data.test_fraction not in (0, Data.test_fraction),
                "holds out each user's last items: [data] split does not apply, and a fraction can only be 0",
            ),
            (
                matching.time_format is not None and data.time is None,
                "needs --time for [matching] time_format",
            ),
            (
                not model._takes_neighbours and {"neighbours", "neighbour_method"} & set(config.matching),
                "has no neighbours: those keys of [matching] are for NNCF",
            ),
            (
                config.training.pretrain_epochs and not model._pretraining(options),
                "has no pre-training: [training] pretrain_epochs is for NeuMF, ONCF and ConvNCF",
            ),
        ):
            if wrong:
                raise ValueError(f"{name} {problem}")

    @classmethod
    def prepare(cls, job: Job, folder: Path, say: Say) -> None:
        data, files = job.config.data, {"valid": job.valid, "test": job.test}
        table = read(job.data, expect=data.names(), **data.reading())
        sources = [ChoiceTable(table, job.config, table.layout)]
        rows = sources[0].chosen(needs_time=True)
        if Matching.of(job.config).rating is None:
            for name in sources[0].ignored_labels():
                _log.warning(
                    f"the 0/1 column {name!r} is ignored, so every row counts as a choice: to count only its "
                    "ones, set [matching] rating to its name and min_rating to 1"
                )
        choices = without_repeats(rows)
        if not len(choices[0]):
            raise ValueError("the data has no rows to learn from")
        if repeats := len(rows[0]) - len(choices[0]):
            say(f"{repeats:,} rows repeat an earlier pair of user and item, and are left out")
        # A test row from the data would come before the rows of a validation file.
        held = ["valid"] if job.valid is None and data.valid_fraction else []
        held += ["test"] if job.valid is None and job.test is None and data.test_fraction else []
        if held and data.time is None and sorted_by_item(choices):
            _log.warning(
                "the rows are sorted by item, not by time, so they are taken in a random order: see --time"
            )
            order = np.random.default_rng(job.config.training.seed).permutation(len(choices[0]))
            choices = choices[0][order], choices[1][order]
        splits = leave_out(choices, held)
        for split, source in files.items():
            if source is not None:
                sources.append(
                    ChoiceTable(read(source, like=table.layout, **data.reading()), job.config, table.layout)
                )
                splits[split] = without_repeats(sources[-1].chosen(needs_time=False))
        log = Log.of(splits, sources, table.layout)
        users, items = log.shape
        say(f"train: {len(splits['train'][0]):,} pairs of {users:,} users and {items:,} items")
        log.save(folder)
        cls(job, folder, torch.device("cpu"))._describe(say)

    def __init__(self, job: Job, folder: Path, device: torch.device) -> None:
        super().__init__(job, folder, device)
        self._log, self._matching = Log.load(folder), Matching.of(job.config)
        self._options = options_of(job.model, job.config.model)
        large = sum(self._log.shape) >= LARGE_TABLE and device.type == "cpu"  # NCCL sums no sparse gradient
        if large and "sparse" not in job.config.model:
            self._options["sparse"] = True
        self._prototype = _blank(job.model, (1, 1), self._options, self._matching)
        self._negatives = self._matching.negatives or self._prototype.num_negatives
        pairs = self._log.splits["train"]
        self._seen = Interactions(*self._log.shape, *pairs)
        previous = previous_items(pairs)
        usable = pairs[0].bincount()[pairs[0]] < len(self._log.items)  # or else there is no negative
        if not usable.any():
            raise ValueError("every user has chosen every item, so there is no negative to learn from")
        if self._prototype._takes_previous and not (usable := usable & (previous != UNKNOWN)).any():
            raise ValueError(
                f"{job.model.__name__} learns from consecutive items, and no user has two to train on"
            )
        self._samples = torch.cat([pairs, previous[None]])[:, usable]
        self._held_out: dict[str, HeldOut] = {}
        self.num_samples = self._samples.shape[1]
        self.splits = [split for split in _EARLIER if split in self._log.splits]
        self.monitors = [f"ndcg@{self._matching.cutoffs[0]}"]

    def _describe(self, say: Say) -> None:
        sample = self._matching.sample
        rivals = "all" if sample == "all" else f"up to {sample} of"
        for split in self.splits:
            rows = self._rows(split)
            line = (
                f"{split}: {rows.size:,} rows, each against {rivals} the items that its user did not choose"
            )
            say("; ".join([line, *rows.remarks]))
        if "valid" in self.splits:
            say(f"ranking by popularity: valid {metrics_line(self.evaluate(self._log.popularity, 'valid'))}")

    def build(self) -> nn.Module:
        neighbours = [self._neighbours] if self._prototype._takes_neighbours else []
        return built(self.job.model, *self._log.shape, *neighbours, options=self._options)

    @cached_property
    def _neighbours(self) -> tuple[Tensor, Tensor]:
        """From the training rows alone, and the same for every rank and peer."""
        generator = torch.Generator().manual_seed(self.job.config.training.seed)
        return self._seen.neighbours(
            self._matching.neighbours, method=self._matching.neighbour_method, generator=generator
        )

    def pretrain(self, fit: Fit) -> Callable[[Any], None]:
        adam = {"optimizer": "adam", "learning_rate": self._matching.pretrain_learning_rate}
        stages = self._prototype._pretraining(self._options).items()
        trained = {stage: fit(stage, partial(build, *self._log.shape), **adam) for stage, build in stages}
        return lambda model: model._start_from(trained)

    def batches(self, batch_size: int, seed: int | None, rank: int, world_size: int) -> Iterator[Comparisons]:
        generator, count = torch.Generator().manual_seed(seed or 0), self._negatives
        size = self.num_samples
        order = torch.arange(size) if seed is None else torch.randperm(size, generator=generator)
        for block in order.split(batch_size * max(1, _BLOCK // batch_size)):
            users, items, previous = self._samples[:, block]
            columns = (users, items, self._seen.sample_negatives(users, count, generator=generator), previous)
            for batch in zip(*(column.split(batch_size) for column in columns), strict=True):
                yield Comparisons(*(column[rank::world_size] for column in batch))

    def loss(self, model: Any, batch: Comparisons) -> Tensor:
        extra = context(model, batch.previous)
        return model.loss(batch.users, batch.items, batch.negatives, **extra, l2=self._matching.sample_l2)

    def after_step(self, model: Any) -> None:
        model._project_moved_()

    def evaluate(self, model: Any, split: str) -> Metrics:
        return self._rows(split).measure(model)

    def _rows(self, split: str) -> HeldOut:
        if split not in self._held_out:
            rows, seed = self._log.splits[split], self.job.config.training.seed
            self._held_out[split] = HeldOut(self._log, rows, _EARLIER[split], self._matching, seed)
        return self._held_out[split]

    def save(self, folder: Path) -> None:
        self._log.save(folder)
        # With their defaults, so that the folder does not depend on those of a later release.
        write_json(folder / _SETTINGS, {"options": self._options, "matching": vars(self._matching)})

    @classmethod
    def restore(cls, model: type, config: Config, folder: Path) -> Recommender:
        with blaming(folder):
            log, saved = Log.load(folder), read_json(folder / _SETTINGS)
        config = dataclasses.replace(config, matching=saved["matching"])
        return Recommender(_blank(model, log.shape, saved["options"], Matching.of(config)), log, config)


def _blank(model: Any, shape: tuple[int, int], options: dict[str, Any], matching: Matching) -> MatchingModel:
    """A model that knows no data. Any lists of neighbours are empty: they come with its weights."""
    lists = [torch.full((size, matching.neighbours), UNKNOWN) for size in shape if model._takes_neighbours]
    with torch.random.fork_rng([]):
        return built(model, *shape, *([lists] if lists else []), options=options)
