"""The fitted mapping from rows to a model's inputs, and its file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..models._field import Field, as_fields
from ._encoded import Encoded
from ._features import Features
from ._fit import fit_columns, fit_sparse
from ._kinds import BY_KIND, Dense, Feature, Sparse
from ._label import Label
from ._table import Table
from ._write import write

_FILE, _VERSION = "encoder.json", 1


class Encoder:
    """Made by `fit` or `load`.

    Attributes:
        fields, num_dense: what a CTR model is built from
        label: the name of the label's column
        layout: how the training file was read. `read(path, like=encoder.layout)` reads another like it.
    """

    def __init__(self, features: Sequence[Feature], label: Label, layout: dict[str, Any]) -> None:
        self._features, self._label = list(features), label
        self.label, self.layout = label.column, {**layout, "label": label.column}
        embedded = [feature for feature in features if not isinstance(feature, Dense)]
        self.fields = list(as_fields(Field(f.name, f.size, f.width) for f in embedded))
        self.num_dense = len(features) - len(embedded)

    @classmethod
    def fit(
        cls,
        table: Table,
        *,
        label: str | int | None = None,
        positive: str | float | None = None,
        features: Features | None = None,
        regression: bool = False,
    ) -> "Encoder":
        """Learn the kinds, vocabularies and scales from the training rows.

        Args:
            label: a column's name or position. By default it is `label`, or the first if there is no header.
            positive: the label that counts as 1, where labels are not 0/1, -1/1, true/false or yes/no
            regression: labels are real numbers
        """
        features = features or Features()
        if not len(table):
            raise ValueError(f"{table._origin.name} has no rows")
        with table._connect() as connection:
            target = Label.fit(connection, table, label, positive, regression)
            if table._sparse:
                fitted = fit_sparse(connection, table, features)
            else:
                fitted = fit_columns(connection, table, target.column, features)
        if all(isinstance(feature, Dense) for feature in fitted):
            raise ValueError(
                f"{table._origin.name} has no column to embed: each is the label, dense or ignored, as one "
                "is by default if it differs in every row"
            )
        return cls(fitted, target, table.layout)

    def encode(self, table: Table, folder: str | os.PathLike[str], *, labelled: bool = True) -> Encoded:
        """Write the table's rows to a folder as arrays, and map them. Columns are matched by name."""
        sparse = isinstance(self._features[0], Sparse)
        if (sparse or table._sparse) and table.layout["format"] != self.layout["format"]:
            raise ValueError(
                f"{table._origin.name} was read as {table.layout['format']}, but the training data was "
                f"{self.layout['format']}"
            )
        write(table, Path(folder), self._features, self._label if labelled else None)
        return Encoded.open(folder)

    def describe(self) -> str:
        """A line for each column and cross: its name, its kind and what was fitted."""
        label = self._label
        meaning = "a number" if label.regression else f"positive: {label.positive or '1, true or yes'}"
        lines = [(self.label, "label", meaning)] + [(f.name, f.kind, f.summary()) for f in self._features]
        if not isinstance(self._features[0], Sparse):
            used = {name for name, _, _ in lines}
            lines += [
                (name, "ignored", "give it a kind to use it")
                for name in self.layout["columns"]
                if name not in used
            ]
        width = max(len(name) for name, _, _ in lines)
        return "\n".join(f"{name:{width}}  {kind:11}  {summary}".rstrip() for name, kind, summary in lines)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write encoder.json in the folder."""
        content = {
            "version": _VERSION,
            "layout": self.layout,
            "label": vars(self._label),
            "features": [{"kind": feature.kind, **vars(feature)} for feature in self._features],
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        partial = Path(folder, f"{_FILE}.partial")
        partial.write_text(json.dumps(content, ensure_ascii=False, allow_nan=False), encoding="utf-8")
        partial.replace(Path(folder, _FILE))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Encoder":
        path = Path(folder, _FILE)
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if (version := content["version"]) == _VERSION:
                features = [BY_KIND[saved.pop("kind")](**saved) for saved in content["features"]]
                return cls(features, Label(**content["label"]), content["layout"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
        raise ValueError(
            f"{path} has format version {version}, and this fastctr reads {_VERSION}: upgrade it"
        )
