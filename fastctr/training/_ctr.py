"""The task of the CTR models: a label for each row of a table."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Encoded, Encoder, Features, Table, read
from ..models import FM, LR
from ._config import Config, Training, check_keys, check_options, defaults
from ._ctr_scoring import Target, all_outputs, outputs_of, unknown_values
from ._ctr_trained import TrainedCTR
from ._files import read_json, write_json
from ._leaks import leaking_columns
from ._metrics import calibration_curve
from ._migrations import upgraded_ctr
from ._task import LARGE_TABLE, Batch, Fit, Job, Metrics, Say, Task, Trained

_OWN_OPTIMISER = {"optimizer", "learning_rate", "l1", "l2"}  # keys that were not chosen for the recipe's
_ROWS_PER_VALIDATION = 150_000
_log = logging.getLogger("fastctr")


class CTRTask(Task):
    @classmethod
    def check(cls, job: Job) -> None:
        name, config = job.model.__name__, job.config
        for key in ("user", "item", "time"):
            if getattr(config.data, key) is not None:
                raise ValueError(f"--{key} is for matching models, and {name} is a CTR model")
        if config.matching:
            raise ValueError(f"[matching] is for matching models, and {name} is a CTR model")
        if config.training.pretrain_epochs and job.model in (LR, FM):
            raise ValueError(f"[training] pretrain_epochs starts a model from an FM, which {name} cannot use")
        metrics = Target(config.data.regression).metrics(torch.zeros(0), torch.zeros(0))
        monitors = [name for name in metrics if not name.startswith(("baseline", "calibration"))]
        if config.training.monitor not in (None, *monitors):
            raise ValueError(
                f"[training] monitor must be one of {', '.join(monitors)}, got {config.training.monitor!r}"
            )
        check_options(job.model, config.model, "model", reserved=["num_dense"])
        check_keys(Features, config.features, "features")
        Features(**config.features)

    @classmethod
    def prepare(cls, job: Job, folder: Path, say: Say) -> None:
        data, tables = job.config.data, _splits(job)
        encoder = Encoder.fit(
            tables["train"],
            label=data.label,
            positive=data.positive,
            features=Features(**job.config.features),
            regression=data.regression,
            mlp=_takes_dense(_options(job)),
        )
        say(encoder.describe())
        encoder.save(folder / "encoder")
        encoder = encoder.sized_for(*tables.values())
        slots = {
            "counts": [field.slots for field in encoder.fields],
            "with_unknown": encoder._vocabulary_slots(),
        }
        write_json(folder / "slots.json", slots)
        for split, table in tables.items():
            encoded = encoder.encode(table, folder / split)
            say("; ".join(filter(None, [f"{split}: {len(encoded):,} rows", unknown_values(encoded.unknown)])))
        train = Encoded.open(folder / "train")
        if not data.regression and not np.ptp(np.asarray(train.labels)):
            raise ValueError(f"the label {encoder.label!r} is the same in every training row")
        for name in leaking_columns(encoder, train, data.regression):
            _log.warning(
                f"the column {name!r} alone gives the label away: unless it is known before the label is, "
                "list it under [features] ignore"
            )

    def __init__(self, job: Job, folder: Path, device: torch.device) -> None:
        super().__init__(job, folder, device)
        self._encoder = Encoder.load(folder / "encoder")
        slots = read_json(folder / "slots.json")  # as many as the run's rows fill
        sized = zip(self._encoder.fields, slots["counts"], strict=True)
        self._fields = [dataclasses.replace(field, slots=count) for field, count in sized]
        self._vocabulary_slots = np.array(slots["with_unknown"], np.int64)
        self.splits = [split for split in ("valid", "test") if (folder / split).exists()]
        self._data = {split: Encoded.open(folder / split) for split in ("train", *self.splits)}
        self.num_samples = len(self._data["train"])
        self._target = Target.of(np.asarray(self._data["train"].labels), job.config.data.regression)
        self.monitors = ["rmse" if self._target.regression else "log_loss"]
        self.loss_unit = self._target.scale**2

        # The defaults are saved too, so that the folder does not depend on those of a later release.
        self._options = _options(job)
        if self._encoder.num_dense:
            if "num_dense" not in self._options:
                raise ValueError(f"{job.model.__name__} has no MLP, so it takes no dense columns")
            self._options["num_dense"] = self._encoder.num_dense
        # Adagrad with no penalty takes the same steps either way. NCCL does not sum sparse gradients.
        large = sum(field.size for field in self._fields) >= LARGE_TABLE and device.type == "cpu"
        if large and "sparse" not in job.config.model and self.settings().table_learning_rate:
            self._options["sparse"] = True

    def settings(self) -> Training:
        config, recipe = self.job.config, self.job.model.recipe  # type: ignore[attr-defined]
        given, chosen = config.given["training"], dict[str, Any]()
        if not _OWN_OPTIMISER & given.keys():
            chosen |= {"table_learning_rate": recipe.table_rate, "learning_rate": recipe.rate}
            # These count in epochs for a user who gives them.
            if not (config.pcrec or config.training.online or {"patience", "plateau_factor"} & given.keys()):
                validations = min(max(self.num_samples // _ROWS_PER_VALIDATION, 1), 4)
                chosen |= {"validations": validations, "patience": 3 if validations > 1 else 8}
            chosen["batch_size"] = min(max(2 ** (self.num_samples // 64).bit_length() // 2, 32), 2048)
        return dataclasses.replace(
            config.training, **{key: x for key, x in chosen.items() if key not in given}
        )

    def build(self) -> nn.Module:
        with torch.device("meta"):
            needed = sum(p.nbytes for p in self.job.model(self._fields, **self._options).parameters())
        if 3 * needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise ValueError(
                f"the model takes {needed / 1e9:,.1f} GB, training takes three times that or more, and this "
                f"machine has {memory / 1e9:,.1f} GB: lower embed_dim, or hash columns into fewer buckets"
            )
        return self._at_base_rate(self.job.model(self._fields, **self._options))

    def constant(self) -> dict[str, Tensor]:
        constant = self.job.model(self._fields, **self._options)
        for parameter in constant.parameters():
            nn.init.zeros_(parameter)
        return self._at_base_rate(constant).state_dict()

    def _at_base_rate(self, model: Any) -> nn.Module:
        ids, values, dense, _ = next(self._data["train"].batches(256, seed=0))
        model._shift_logits_to(
            self._target.constant_output(), ids, values, dense if model.num_dense else None
        )
        return model

    def pretrain(self, fit: Fit) -> Callable[[Any], None]:
        options = {key: self._options[key] for key in defaults(FM)}
        fm = fit("FM", lambda: self._at_base_rate(FM(self._fields, **options)))
        return lambda model: model.init_from_fm(fm)

    def batches(self, batch_size: int, seed: int | None, rank: int, world_size: int) -> Iterator[Batch]:
        """Some ids are hidden, so that the unknown id is trained even where every value is common."""
        rate, slots = self.job.config.training.unknown_rate, self._vocabulary_slots
        rate = min(0.01, 2000 / self.num_samples) if rate is None else rate
        random = np.random.default_rng([seed or 0, 1])
        for batch in self._data["train"].batches(batch_size, seed=seed):
            if seed is not None and len(slots):
                count = random.binomial(len(batch.ids) * len(slots), rate)
                rows = random.integers(len(batch.ids), size=count)
                batch.ids.numpy()[rows, random.choice(slots, count)] = 0
            yield [None if tensor is None else tensor.tensor_split(world_size)[rank] for tensor in batch]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return self._target.loss(outputs_of(model, batch), batch[3])

    def evaluate(self, model: Any, split: str) -> Metrics:
        return self._target.metrics(*all_outputs(model, [self._data[split]]))

    def plots(self, model: Any) -> dict[str, Any]:
        if not self.splits:
            return {}
        outputs, labels = all_outputs(model, [self._data[self.splits[0]]])
        return {"calibration_curve": calibration_curve(self._target.scores(outputs.double()), labels)}

    def score(self, model: Any, batch: Batch) -> Tensor:
        return torch.stack([outputs_of(model, batch), batch[3]], 1)

    def measure(self, scored: Tensor) -> Metrics:
        return self._target.metrics(*scored.unbind(1))

    def save(self, folder: Path) -> None:
        self._encoder.save(folder / "encoder")
        write_json(folder / "ctr.json", {"options": self._options, "target": vars(self._target)})

    def release(self) -> None:
        self._data.clear()

    @classmethod
    def restore(cls, model: type, config: Config, folder: Path) -> Trained:
        saved = upgraded_ctr(read_json(folder / "ctr.json"), config.data.regression)
        encoder = Encoder.load(folder / "encoder")
        return TrainedCTR(model, saved["options"], encoder, config.data, Target(**saved["target"]))


def _options(job: Job) -> dict[str, Any]:
    return defaults(job.model) | dict(job.model.recipe.options) | job.config.model  # type: ignore[attr-defined]


def _takes_dense(options: dict[str, Any]) -> bool:
    return "num_dense" in options and bool(options["hidden"])


def _splits(job: Job) -> dict[str, Table]:
    """The splits that have rows."""
    data, given = job.config.data, {"valid": job.valid, "test": job.test}
    shares = {split: getattr(data, f"{split}_fraction") * (source is None) for split, source in given.items()}
    tables = {"train": read(job.data, expect=data.names(), **data.reading())._without_empty_rows()}
    if any(shares.values()):
        ordered = data.split == "ordered" if data.split else job.config.training.online
        parts = tables["train"].split(**shares, seed=job.config.training.seed, ordered=ordered)
        tables = dict(zip(("train", "valid", "test"), parts, strict=True))
        tables = {split: table for split, table in tables.items() if len(table)}
    for split, source in given.items():
        if source is not None:
            tables[split] = read(source, like=tables["train"].layout, **data.reading())._without_empty_rows()
            if not len(tables[split]):
                raise ValueError(f"the {split} data has no rows")
    return tables
