"""A trained CTR model, on raw rows."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Encoded, Encoder, Table, read
from ._config import Data
from ._ctr_scoring import Target, all_outputs, unknown_values
from ._task import Metrics, Source, Trained

_log = logging.getLogger("fastctr")


class TrainedCTR(Trained):
    """What `load` returns for a CTR model.

    Attributes:
        encoder: the `fastctr.data.Encoder` that was fitted on the training split.
    """

    def __init__(
        self, family: type, options: dict[str, Any], encoder: Encoder, data: Data, target: Target
    ) -> None:
        self.model, self.encoder = family(encoder.fields, **options), encoder
        self._options, self._data, self._target = options, data, target

    def evaluate(self, data: Source, **reading: Any) -> Metrics:
        return self._target.metrics(*self._outputs(self._read(data, reading), labelled=True))

    def predict(self, data: Source, **reading: Any) -> np.ndarray:
        outputs, _ = self._outputs(self._read(data, reading), labelled=False)
        return self._target.scores(outputs.double()).numpy()

    def inputs(self, data: Source, **reading: Any) -> dict[str, np.ndarray]:
        """All the rows, encoded, under the names that the model and its ONNX graph take."""
        parts = [part._arrays for part in _parts(self.encoder, self._read(data, reading), labelled=False)]
        empty = {name: tensor.numpy() for name, tensor in self._example(0).items()}  # which sets the dtypes
        return {
            name: np.concatenate([array, *(part[name] for part in parts)]) for name, array in empty.items()
        }

    def _read(self, data: Source, reading: dict[str, Any]) -> Table:
        return read(data, **self._data.reading_like(self.encoder.layout) | reading)

    def _outputs(self, table: Table, labelled: bool) -> tuple[Tensor, Tensor]:
        """With as many slots as these rows fill, so that no time goes on padding and no value is lost."""
        encoder, model = self.encoder.sized_for(table), self.model
        if encoder.fields != self.encoder.fields:
            with torch.device("meta"):
                model = type(model)(encoder.fields, **self._options).eval()
            model.load_state_dict(self.model.state_dict(), assign=True)
        return all_outputs(model, _parts(encoder, table, labelled))

    def _serving(self) -> nn.Module:
        return _Scorer(self.model, list(self.encoder._widths), self._target)

    def _example(self, rows: int) -> dict[str, Tensor]:
        ids = torch.cat([torch.randint(field.size, (rows, field.slots)) for field in self.encoder.fields], 1)
        widths = self.encoder._widths
        return {name: ids if name == "ids" else torch.rand(rows, width) for name, width in widths.items()}


def _parts(encoder: Encoder, table: Table, labelled: bool) -> Iterator[Encoded]:
    unknown = Counter[str]()
    for part in encoder._parts(table, labelled):
        unknown.update(part.unknown)
        yield part
    if text := unknown_values(unknown):
        _log.warning(text)


class _Scorer(nn.Module):
    def __init__(self, model: nn.Module, inputs: list[str], target: Target) -> None:
        super().__init__()
        self.model, self.inputs, self.target = model, inputs, target
        self.gives_probabilities = not target.regression

    def forward(self, ids: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> Tensor:
        return self.target.scores(self.model(**dict(zip(self.inputs, (ids, second, third), strict=False))))
