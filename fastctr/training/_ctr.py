"""The task of the CTR models: a label for each row of a table."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..data import Encoded, Encoder, Features, Table, read
from ..models import FM, LR
from ._config import Config, check_keys, check_options, defaults
from ._files import read_json, write_json
from ._metrics import click_metrics, regression_metrics
from ._runtime import moved
from ._task import Batch, Fit, Job, Metrics, Say, Source, Task, Trained

_INPUTS = ("ids", "values", "dense")
_SCORING_BATCH = 4096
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
        metrics = _measure(config.data.regression)(torch.zeros(0), torch.zeros(0))
        if config.training.monitor not in (None, *metrics):
            raise ValueError(
                f"[training] monitor must be one of {', '.join(metrics)}, got {config.training.monitor!r}"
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
        )
        say(encoder.describe())
        encoder.save(folder / "encoder")
        for split, table in tables.items():
            encoded = encoder.encode(table, folder / split)
            say(f"{split}: {len(encoded):,} rows" + (f"; {text}" if (text := _unknown(encoded)) else ""))

    def __init__(self, job: Job, folder: Path, device: torch.device) -> None:
        super().__init__(job, folder, device)
        self._encoder, self._regression = Encoder.load(folder / "encoder"), job.config.data.regression
        self.splits = [split for split in ("valid", "test") if (folder / split).exists()]
        self._data = {split: Encoded.open(folder / split) for split in ("train", *self.splits)}
        self.num_samples = len(self._data["train"])
        self.monitors = ["rmse"] if self._regression else ["auc", "log_loss"]
        self._loss = functional.mse_loss if self._regression else functional.binary_cross_entropy_with_logits

        # The defaults are saved too, so that the folder does not depend on those of a later release.
        self._options = defaults(job.model) | job.config.model
        if self._encoder.num_dense:
            if "num_dense" not in self._options:
                raise ValueError(f"{job.model.__name__} has no MLP, so it takes no dense columns")
            self._options["num_dense"] = self._encoder.num_dense

    def build(self) -> nn.Module:
        return self.job.model(self._encoder.fields, **self._options)

    def pretrain(self, fit: Fit) -> Callable[[Any], None]:
        options = {key: self._options[key] for key in defaults(FM)}
        fm = fit("FM", lambda: FM(self._encoder.fields, **options))
        return lambda model: model.init_from_fm(fm)

    def batches(self, batch_size: int, seed: int | None, rank: int, world_size: int) -> Iterator[Batch]:
        return self._data["train"].batches(batch_size, seed=seed, rank=rank, world_size=world_size)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return self._loss(_logits(model, batch), batch[3])

    def evaluate(self, model: Any, split: str) -> Metrics:
        return _evaluate(model, self._data[split], self._regression)

    def score(self, model: Any, batch: Batch) -> Tensor:
        return torch.stack([_logits(model, batch), batch[3]], 1)

    def measure(self, scored: Tensor) -> Metrics:
        return _measure(self._regression)(*scored.unbind(1))

    def save(self, folder: Path) -> None:
        self._encoder.save(folder / "encoder")
        inputs = list(_named(next(self._data["train"].batches(1))))
        write_json(folder / "ctr.json", {"options": self._options, "inputs": inputs})

    def release(self) -> None:
        """Let go of the mapped rows, so that their files can be deleted."""
        self._data.clear()

    @classmethod
    def restore(cls, model: type, config: Config, folder: Path) -> Trained:
        encoder, saved = Encoder.load(folder / "encoder"), read_json(folder / "ctr.json")
        return TrainedCTR(model(encoder.fields, **saved["options"]), encoder, config, saved["inputs"])


class TrainedCTR(Trained):
    """What `load` returns for a CTR model.

    Attributes:
        encoder: the `fastctr.data.Encoder` that was fitted on the training split.
    """

    def __init__(self, model: nn.Module, encoder: Encoder, config: Config, inputs: list[str]) -> None:
        self.model, self.encoder, self._data, self._inputs = model, encoder, config.data, inputs

    def evaluate(self, data: Source, **reading: Any) -> Metrics:
        with self._encoded(data, reading, labelled=True) as encoded:
            return _evaluate(self.model, encoded, self._data.regression)

    def predict(self, data: Source, **reading: Any) -> np.ndarray:
        with self._encoded(data, reading, labelled=False) as encoded:
            logits = _all_logits(self.model, encoded).double()
        return (logits if self._data.regression else logits.sigmoid()).numpy()

    def inputs(self, data: Source, **reading: Any) -> dict[str, np.ndarray]:
        """All the rows, encoded, under the names that the model and its ONNX graph take."""
        with self._encoded(data, reading, labelled=False) as encoded:
            named = _named(next(encoded.batches(len(encoded)))) if len(encoded) else self._example(0)
            return {
                name: t.numpy().astype("int64" if name == "ids" else "float32") for name, t in named.items()
            }

    @contextmanager
    def _encoded(self, data: Source, reading: dict[str, Any], labelled: bool) -> Iterator[Encoded]:
        table = read(data, **self._data.reading_like(self.encoder.layout) | reading)
        with tempfile.TemporaryDirectory(prefix="fastctr-") as work:
            encoded = self.encoder.encode(table, Path(work) / "rows", labelled=labelled)
            if text := _unknown(encoded):
                _log.warning(text)
            yield encoded

    def _serving(self) -> nn.Module:
        return _Scorer(self.model, self._inputs, self._data.regression)

    def _example(self, rows: int) -> dict[str, Tensor]:
        ids = torch.cat([torch.randint(field.size, (rows, field.slots)) for field in self.encoder.fields], 1)
        inputs = {
            "ids": ids,
            "values": torch.rand(ids.shape),
            "dense": torch.rand(rows, self.encoder.num_dense),
        }
        return {name: inputs[name] for name in self._inputs}


class _Scorer(nn.Module):
    def __init__(self, model: nn.Module, inputs: list[str], regression: bool) -> None:
        super().__init__()
        self.model, self.inputs, self.regression = model, inputs, regression
        self.gives_probabilities = not regression

    def forward(self, ids: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Tensor:
        logits = self.model(**dict(zip(self.inputs, (ids, second, third), strict=False)))
        # onnxruntime's Sigmoid is an approximation, whose error is as large as a small score.
        return logits if self.regression else 1 / (1 + torch.exp(-logits))


def _splits(job: Job) -> dict[str, Table]:
    """The splits that have rows."""
    data, given = job.config.data, {"valid": job.valid, "test": job.test}
    shares = {split: getattr(data, f"{split}_fraction") * (source is None) for split, source in given.items()}
    tables = {"train": read(job.data, **data.reading())}
    if any(shares.values()):
        ordered = data.split == "ordered" if data.split else job.config.training.online
        parts = tables["train"].split(**shares, seed=job.config.training.seed, ordered=ordered)
        tables = dict(zip(("train", "valid", "test"), parts, strict=True))
        tables = {split: table for split, table in tables.items() if len(table)}
    for split, source in given.items():
        if source is not None:
            tables[split] = read(source, like=tables["train"].layout, **data.reading())
            if not len(tables[split]):
                raise ValueError(f"the {split} data has no rows")
    return tables


def _named(batch: Batch) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in zip(_INPUTS, batch, strict=False) if tensor is not None}


def _logits(model: Any, batch: Batch) -> Tensor:
    """The FM that pre-trains a model has no use for its dense columns."""
    return model(batch[0], batch[1], batch[2] if model.num_dense else None).float()


@torch.no_grad()
def _all_logits(model: Any, encoded: Encoded) -> Tensor:
    device = next(model.parameters()).device
    logits, start = torch.empty(len(encoded), device=device), 0
    for batch in encoded.batches(_SCORING_BATCH):
        part = _logits(model, moved(batch[:3], device))
        logits[start : start + len(part)] = part
        start += len(part)
    logits = logits.cpu()
    if len(bad := logits.isfinite().logical_not().nonzero()):
        raise FloatingPointError(
            f"the model's score is not finite for {len(bad):,} of {len(logits):,} rows, first for row "
            f"{int(bad[0]) + 1}: its weights have diverged, or a value is too large"
        )
    return logits


def _measure(regression: bool) -> Callable[[Tensor, Tensor], Metrics]:
    return regression_metrics if regression else click_metrics


def _evaluate(model: Any, encoded: Encoded, regression: bool) -> Metrics:
    return _measure(regression)(_all_logits(model, encoded), torch.from_numpy(np.array(encoded.labels)))


def _unknown(encoded: Encoded) -> str:
    """How many values got the unknown id, by column, or "" if none did."""
    counts = (+Counter(encoded.unknown)).most_common()
    parts = [f"{count:,} in {column}" for column, count in counts]
    if len(parts) > 6:
        parts[5:] = [f"{sum(count for _, count in counts[5:]):,} in {len(counts) - 5} other columns"]
    return f"unknown values: {', '.join(parts)}" if parts else ""
