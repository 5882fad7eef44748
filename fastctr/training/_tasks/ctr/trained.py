"""A trained CTR model, on raw rows."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ....data import Encoded, Encoder, Table, read
from ..._classes import built, is_built_in
from ..._engine.config import Data
from ..._engine.trained import Trained
from ..._engine.types import Metrics, Source
from .saved import Blueprint
from .scoring import all_outputs, checked_finite, outputs_of, random_inputs, unknown_values
from .target import Targets
from .truth import Truth, if_present, label_shape, require_nested

_log = logging.getLogger("fastctr")


class TrainedCTR(Trained):
    _family = "CTR"

    def __init__(self, kind: type, blueprint: Blueprint, data: Data) -> None:
        self._options, self._encoder, self._targets = blueprint.options, blueprint.encoder, blueprint.targets
        self._weight, self._group = blueprint.weight, blueprint.group
        self._data, self._has_warned = data, False
        self._sources = {name for each in self._encoder._features for name in each.sources()}
        self._columns = self._sources | set(self._encoder.layout["columns"])
        self._renames_columns = data.reading_like(self._encoder.layout)["columns"] is not None
        self.model = built(kind, self._encoder.fields, options=self._options)

    @property
    def encoder(self) -> Encoder:
        return self._encoder

    def predict(self, data: Source, **reading: Any) -> np.ndarray:
        data = self._without_other_keys(data, reading)
        if (inputs := self._request(data, reading)) is None:
            return super().predict(data, **reading)
        device = next(self.model.parameters()).device
        tensors = {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}
        with torch.no_grad():
            arguments = tensors["ids"], tensors.get("values"), tensors.get("dense")
            outputs = outputs_of(self.model, len(self._targets), *arguments)
        return self._targets.scores(checked_finite(outputs.cpu().numpy()))

    def evaluate(
        self, data: Source, *, weight: str | None = None, group: str | None = None, **reading: Any
    ) -> Metrics:
        table = self._encoder._checked(self._read(data, reading), labelled=True)
        weight = weight or if_present(table, self._weight, "weight")
        group = group or if_present(table, self._group, "group")
        truth = Truth.of(table, self._encoder, weight, group)
        require_nested(type(self.model), table, truth, self._targets.names)
        return self._targets.metrics(self._outputs(table, labelled=True), truth)

    def inputs(self, data: Source, **reading: Any) -> dict[str, np.ndarray]:
        data = self._without_other_keys(data, reading)
        if (inputs := self._request(data, reading)) is not None:
            return inputs
        parts = [part._arrays for part in _parts(self._encoder, self._read(data, reading), labelled=False)]
        empty = {name: tensor.numpy() for name, tensor in self._example(0).items()}  # which sets the dtypes
        return {
            name: np.concatenate([array, *(part[name] for part in parts)]) for name, array in empty.items()
        }

    def _score_names(self) -> list[str]:
        return ["score"] if len(self._targets) == 1 else [f"score_{name}" for name in self._targets.names]

    def _warm_up(self) -> None:
        self._encoder._warm_up()

    def _without_other_keys(self, data: Source, reading: dict[str, Any]) -> Source:
        """A request may carry lists and tables that are no columns, and must not set its number of rows."""
        by_name = isinstance(data, Mapping) and not reading and not self._renames_columns
        if by_name and not data.keys() <= self._columns and self._sources <= data.keys():
            return {name: cells for name, cells in data.items() if name in self._columns}
        return data

    def _request(self, data: Source, reading: dict[str, Any]) -> dict[str, np.ndarray] | None:
        """The inputs of a few rows in memory, or None if they must be read as a file is.

        A server meets unknown values all day, so only the first such request warns.
        """
        encoded = None if reading or self._renames_columns else self._encoder._request(data)
        if encoded is None:
            return None
        if encoded.unknown and not self._has_warned:
            self._has_warned = True
            _log.warning(unknown_values(encoded.unknown))
        return encoded._arrays | {"ids": encoded._arrays["ids"].astype(np.int64)}

    def _describe(self) -> str:
        return self._encoder._describe(self._weight)

    def _read(self, data: Source, reading: dict[str, Any]) -> Table:
        return read(data, **self._data.reading_like(self._encoder.layout) | reading)

    def _predict(self, table: Table) -> np.ndarray:
        return self._targets.scores(self._outputs(table, labelled=False))

    def _outputs(self, table: Table, labelled: bool) -> np.ndarray:
        """With as many slots as these rows fill, so that no time goes on padding and no value is lost."""
        model, kind = self.model, type(self.model)
        encoder = self._encoder.sized_for(table) if is_built_in(kind) else self._encoder
        if encoder.fields != self._encoder.fields:
            with torch.device("meta"):
                model = built(kind, encoder.fields, options=self._options).eval()
            model.load_state_dict(self.model.state_dict(), assign=True)
        return all_outputs(model, len(self._targets), _parts(encoder, table, labelled))

    def _serving(self) -> nn.Module:
        return _Scorer(self.model, list(self._encoder._widths), self._targets)

    def _example(self, rows: int) -> dict[str, Tensor]:
        return random_inputs(self._encoder, rows)


def _parts(encoder: Encoder, table: Table, labelled: bool) -> Iterator[Encoded]:
    unknown = Counter[str]()
    for part in encoder._parts(table, labelled):
        unknown.update(part.unknown)
        yield part
    if text := unknown_values(unknown):
        _log.warning(text)


class _Scorer(nn.Module):
    """From the inputs that the encoder has, in order, to the scores."""

    def __init__(self, model: nn.Module, inputs: list[str], targets: Targets) -> None:
        super().__init__()
        self.model, self.inputs, self.shape = model, inputs, label_shape(-1, len(targets))
        self.gives_probabilities = not targets.regression
        self.scales, self.shifts = (torch.from_numpy(x).float() for x in (targets.scales, targets.shifts))

    def forward(self, ids: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Tensor:
        named = dict(zip(self.inputs, (ids, second, third), strict=False))
        outputs = self.model(ids, named.get("values"), named.get("dense")).reshape(self.shape)
        if not self.gives_probabilities:
            return outputs * self.scales + self.shifts
        # onnxruntime's Sigmoid is an approximation, whose error is as large as a small score.
        return 1 / (1 + torch.exp(-outputs))
