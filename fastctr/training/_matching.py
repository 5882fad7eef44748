"""Training a matching model: its rows, its negatives and its pre-training."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import read
from ..models import GMF, LRML, MLP, NNCF, ONCF, ConvNCF, NeuMF, TransRec
from ..models.matching import Interactions
from ..models.matching._base import MatchingModel
from ._config import Config, Data, check_options, defaults
from ._files import read_json, write_json
from ._matching_log import UNKNOWN, HeldOut, Log, leave_out, previous_items, sorted_by_item, without_repeats
from ._matching_rows import Matching, Rows
from ._matching_trained import Recommender
from ._ranking import context
from ._report import spelled
from ._task import LARGE_TABLE, Batch, Fit, Job, Metrics, Say, Task

_BLOCK = 1 << 16  # samples whose negatives are drawn at a time
_SETTINGS = "matching.json"
_EARLIER = {"valid": ["train"], "test": ["train", "valid"]}
_MAX_SAMPLE = 10_000
_log = logging.getLogger("fastctr")


class MatchingTask(Task):
    @classmethod
    def base_config(cls, model: type) -> dict[str, Any]:
        # At 0.001 the small models rank by popularity for about as many epochs as early stopping allows.
        rate = {} if model in (NNCF, ONCF, ConvNCF) else {"learning_rate": 0.005}
        # A relation shared with the negatives learns to point at the positive, which serving cannot do.
        return {"training": rate, "model": {"share_relation": False} if model is LRML else {}}

    @classmethod
    def check(cls, job: Job) -> None:
        name, config, data = job.model.__name__, job.config, job.config.data
        options = defaults(job.model) | config.model
        check_options(job.model, config.model, "model")
        matching = Matching.of(config)
        _blank(job.model, (1, 1), options, matching)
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
                job.model is not NNCF and {"neighbours", "neighbour_method"} & set(config.matching),
                "has no neighbours: those keys of [matching] are for NNCF",
            ),
            (
                config.training.pretrain_epochs and job.model not in (NeuMF, ONCF, ConvNCF),
                "has no pre-training: [training] pretrain_epochs is for NeuMF, ONCF and ConvNCF",
            ),
            (
                config.training.pretrain_epochs and options.get("share_embeddings"),
                "cannot start from a GMF and an MLP with share_embeddings",
            ),
        ):
            if wrong:
                raise ValueError(f"{name} {problem}")

    @classmethod
    def prepare(cls, job: Job, folder: Path, say: Say) -> None:
        data, files = job.config.data, {"valid": job.valid, "test": job.test}
        table = read(job.data, expect=data.names(), **data.reading())
        sources = [Rows(table, job.config, table.layout)]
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
                    Rows(read(source, like=table.layout, **data.reading()), job.config, table.layout)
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
        self._options = defaults(job.model) | job.config.model
        large = sum(self._log.shape) >= LARGE_TABLE and device.type == "cpu"  # NCCL sums no sparse gradient
        if large and "sparse" not in job.config.model:
            self._options["sparse"] = True
        usual = _blank(job.model, (1, 1), self._options, self._matching).num_negatives
        self._negatives = self._matching.negatives or usual
        pairs = self._log.splits["train"]
        self._seen = Interactions(*self._log.shape, *pairs)
        previous = previous_items(pairs)
        usable = pairs[0].bincount()[pairs[0]] < len(self._log.items)  # or else there is no negative
        if not usable.any():
            raise ValueError("every user has chosen every item, so there is no negative to learn from")
        if job.model is TransRec and not (usable := usable & (previous != UNKNOWN)).any():
            raise ValueError("TransRec learns from consecutive items, and no user has two to train on")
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
            say(f"ranking by popularity: valid {spelled(self.evaluate(self._log.popularity, 'valid'))}")

    def build(self) -> nn.Module:
        neighbours = [self._neighbours] if self.job.model is NNCF else []
        return self.job.model(*self._log.shape, *neighbours, **self._options)

    @cached_property
    def _neighbours(self) -> tuple[Tensor, Tensor]:
        """From the training rows alone, and the same for every rank and peer."""
        generator = torch.Generator().manual_seed(self.job.config.training.seed)
        return self._seen.neighbours(
            self._matching.neighbours, method=self._matching.neighbour_method, generator=generator
        )

    def pretrain(self, fit: Fit) -> Callable[[Any], None]:
        options, shape = self._options, self._log.shape
        tables = {key: options[key] for key in ("embed_dim", "init_std", "sparse")}
        adam = {"optimizer": "adam", "learning_rate": self._matching.pretrain_learning_rate}
        if self.job.model is NeuMF:
            tower = {key: options[key] for key in defaults(MLP)}
            tower["embed_dim"] = options["mlp_embed_dim"] or defaults(MLP)["embed_dim"]
            gmf = fit("GMF", lambda: GMF(*shape, **tables), **adam)
            mlp = fit("MLP", lambda: MLP(*shape, **tower), **adam)
            return lambda model: model.init_from(gmf, mlp)

        def factorisation() -> GMF:
            model = GMF(*shape, objective="bpr", **tables)
            model.head.weight.requires_grad_(False).fill_(1)
            return model

        def start(model: Any) -> None:
            model.user_embedding.load_state_dict(trained.user_embedding.state_dict())
            model.item_embedding.load_state_dict(trained.item_embedding.state_dict())

        trained = fit("MF", factorisation, **adam)
        return start

    def batches(self, batch_size: int, seed: int | None, rank: int, world_size: int) -> Iterator[Batch]:
        generator, count = torch.Generator().manual_seed(seed or 0), self._negatives
        size = self.num_samples
        order = torch.arange(size) if seed is None else torch.randperm(size, generator=generator)
        for block in order.split(batch_size * max(1, _BLOCK // batch_size)):
            users, items, previous = self._samples[:, block]
            columns = (users, items, self._seen.sample_negatives(users, count, generator=generator), previous)
            for batch in zip(*(column.split(batch_size) for column in columns), strict=True):
                yield [column[rank::world_size] for column in batch]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model.loss(*batch[:3], **context(model, batch[3]), l2=self._matching.sample_l2)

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
        log, saved = Log.load(folder), read_json(folder / _SETTINGS)
        config = dataclasses.replace(config, matching=saved["matching"])
        return Recommender(_blank(model, log.shape, saved["options"], Matching.of(config)), log, config)


def _blank(model: type, shape: tuple[int, int], options: dict[str, Any], matching: Matching) -> MatchingModel:
    """A model that knows no data. NNCF's lists are empty: they come with its weights."""
    lists = [[torch.full((size, matching.neighbours), UNKNOWN) for size in shape]] if model is NNCF else []
    with torch.random.fork_rng([]):
        return model(*shape, *lists, **options)
