"""The fitted mapping from rows to a model's inputs, and its file."""

import dataclasses
import json
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._atomic import replacing
from ..models._field import as_fields
from . import _format_1
from ._arrow import in_threads
from ._cells import canonical
from ._encoded import DTYPES, Encoded
from ._features import Features
from ._fit import fit_features, grown_features
from ._kinds import BY_KIND, Feature, Sparse
from ._kinds.base import Block
from ._label import Label, LabelKeys, label_columns, label_values
from ._requests import Requests
from ._table import CellError, Rows, Table

_FILE, _VERSION = "encoder.json", 3
_CELLS = 1 << 24  # encoded at a time
_log = logging.getLogger("fastctr.data")


class Encoder:
    """Made by `fit` or `load`.

    Attributes:
        fields, num_dense: what a CTR model is built from
        label: the name of the label's column, or a list if there are several
        labels: those names, always as a list
        layout: how the training file was read. `read(path, like=encoder.layout)` reads another like it.
    """

    def __init__(self, features: Sequence[Feature], labels: Sequence[Label], layout: dict[str, Any]) -> None:
        by_name = {feature.name: feature for feature in features}
        features = self._features = [feature.among(by_name) for feature in features]
        self._labels = list(labels)
        self.labels = [label.column for label in labels]
        self.label = self.labels[0] if len(labels) == 1 else list(self.labels)
        self.layout = {**layout, "label": self.label}
        if lists := {name: form for feature in features for name, form in feature.list_sources().items()}:
            self.layout["lists"] = lists  # by which `read` knows one list for all rows. It is not saved.
        self._spelling = _format_1.spelling_of(layout)
        self.fields = list(as_fields(field for feature in features for field in feature.fields()))
        self.num_dense = sum(feature.num_dense() for feature in features)
        self._first_slots = np.cumsum([0, *(sum(field.slots for field in f.fields()) for f in features)])
        self._first_dense = np.cumsum([0, *(feature.num_dense() for feature in features)])
        slots, weighted = int(self._first_slots[-1]), any(feature.weighted() for feature in features)
        widths = {"ids": slots, "values": slots * weighted, "dense": self.num_dense}
        self._widths = {name: width for name, width in widths.items() if width}

    @classmethod
    def fit(
        cls,
        table: Table,
        *,
        label: LabelKeys = None,
        positive: str | float | None = None,
        features: Features | None = None,
        regression: bool = False,
        mlp: bool = True,
    ) -> "Encoder":
        """Learn the kinds, vocabularies and scales from the training rows.

        Args:
            label: a column's name or position, or a list of them. By default it is `label`, or the first if
                there is no header.
            positive: the label that counts as 1, where labels are not 0/1, -1/1, true/false or yes/no
            regression: labels are real numbers
            mlp: whether the model takes `dense`. If not, columns of vectors are embedded.
        """
        table = table._without_empty_rows()
        if not len(table):
            raise ValueError(f"{table._source} has no rows")
        with table._locating():
            columns = label_columns(table, label)
            labels = [Label.fit(table, column, positive, regression) for column in columns]
            fitted = fit_features(table, columns, features or Features(), mlp)
        if not any(feature.fields() for feature in fitted):
            raise ValueError(
                f"{table._source} has no column to embed: each is the label, dense or ignored, as one "
                "is by default if it differs in every row"
            )
        return cls(fitted, labels, table.layout)

    def grown(self, table: Table, *, min_count: int = 2) -> "Encoder":
        """A copy that also has ids for the values that are new in those rows, at the end of each field.

        Every other value keeps its id, and every column its kind, its buckets and its scale.
        """
        table = self._checked(table, labelled=False)._without_empty_rows()
        if not len(table):
            return self
        with table._locating():
            grown = grown_features(self._features, table, min_count)
        return Encoder(grown, self._labels, self.layout)

    def sized_for(self, *tables: Table) -> "Encoder":
        """A copy whose fields have just the slots that those rows fill, up to `max_slots`.

        The ids stay, so a model of either's `fields` takes the other's `state_dict`.
        """
        if self._spelling is not canonical:  # other slots would sum in another order
            return self
        checked = [self._checked(table, labelled=False) for table in tables]
        return Encoder([feature.sized_for(checked) for feature in self._features], self._labels, self.layout)

    def encode(self, table: Table, folder: str | os.PathLike[str], *, labelled: bool = True) -> Encoded:
        """Write the table's rows to a folder as arrays, and map them. Columns are matched by name."""
        widths = self._widths | ({"labels": len(self.labels)} if labelled else {})
        return Encoded._write(Path(folder), widths, self._parts(table, labelled))

    def describe(self) -> str:
        """A line for each column and cross: its name, its kind and what was fitted."""
        return self._describe(weight=None)

    def _describe(self, weight: str | None) -> str:
        lines = [(label.column, "label", label.summary()) for label in self._labels]
        lines += [(f.name, f.kind, f.summary()) for f in self._features]
        lines += [] if weight is None else [(weight, "weight", "")]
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
        features = [{"kind": feature.kind, **_saved(feature)} for feature in self._features]
        layout = {key: value for key, value in self.layout.items() if key != "lists"}
        label = self._labels[0] if len(self._labels) == 1 else self._labels
        content = {"version": _VERSION, "layout": layout, "label": label, "features": features}
        with replacing(Path(folder, _FILE)) as partial:
            text = json.dumps(content, ensure_ascii=False, allow_nan=False, default=_saved)
            partial.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Encoder":
        path = Path(folder, _FILE)
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            content = _format_1.upgraded(content) if content["version"] == 1 else content
            if (version := content["version"]) in (2, _VERSION):  # 2 lacks only the tokens that were `added`
                features = [BY_KIND[saved.pop("kind")].restore(saved) for saved in content["features"]]
                labels = content["label"] if isinstance(content["label"], list) else [content["label"]]
                return cls(features, [Label(**saved) for saved in labels], content["layout"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is damaged: {error!r}") from error
        raise ValueError(
            f"{path} has format version {version}, and this fastctr reads up to {_VERSION}: upgrade it"
        )

    def _vocabulary_slots(self) -> list[int]:
        """The columns of `ids` in which 0 is the unknown id."""
        firsts = self._first_slots.tolist()
        return [
            first + n for first, f in zip(firsts, self._features, strict=False) for n in f.vocabulary_slots()
        ]

    def _parts(self, table: Table, labelled: bool) -> Iterator[Encoded]:
        """The rows, a stretch at a time and in memory."""
        table, dropped = self._checked(table, labelled), Counter[str]()
        with table._locating():
            for label in self._labels if labelled else ():
                label.check(table)
            for rows in table._rows(_CELLS // sum(self._widths.values()) + 1):
                yield self._encoded(rows, labelled, dropped)
        _warn_of_dropped(table._source, dropped)

    def _request(self, source: Any) -> Encoded | None:
        """What `_parts` gives for a few unlabelled rows in memory, far sooner. Threads may share it.

        It gives None for any other source, and for rows with a fault, which `read` and `_parts` then name.
        """
        try:
            if (rows := self._requests.rows(source)) is None:
                return None
            arrays, dropped = self._blank(len(rows)), Counter[str]()
            unknown = self._requests.together.fill(arrays["ids"], rows.stacks)
            for n, feature in self._requests.together.others.items():
                block = feature.encode(rows)
                self._fill(arrays, n, block)
                unknown[n] = block.unknown
                dropped.update(block.dropped)
        except (CellError, ValueError, TypeError, OverflowError, NotImplementedError):
            return None
        _warn_of_dropped(rows.source, dropped)
        counts = Counter(
            {name: count for n in sorted(unknown) for name, count in unknown[n].items() if count}
        )
        return Encoded({name: array.T.copy() for name, array in arrays.items()}, counts)

    def _warm_up(self) -> None:
        """Builds the indexes that the first request would."""
        for feature in self._features:
            feature.warm_up()
        self._request(dict.fromkeys(self.layout["columns"]))  # Arrow imports and sets up much at first use

    @cached_property
    def _requests(self) -> Requests:
        return Requests(self._features, self._first_slots, self.layout, self._checked)

    def _checked(self, table: Table, labelled: bool) -> Table:
        if (isinstance(self._features[0], Sparse) or table._sparse) and table.layout["format"] != self.layout[
            "format"
        ]:
            raise ValueError(
                f"{table._source} was read as {table.layout['format']}, but the training data was "
                f"{self.layout['format']}"
            )
        taken: dict[int, str] = {}
        sources = [name for feature in self._features for name in feature.sources()]
        for name in sources + self.labels * labelled:
            if (other := taken.setdefault(table._position(name), name)) != name:
                raise ValueError(f"{table._source} has one column where training had {other!r} and {name!r}")
        return (table._without_empty_rows() if labelled else table)._spelled_by(self._spelling)

    def _encoded(self, rows: Rows, labelled: bool, dropped: Counter[str]) -> Encoded:
        blocks = in_threads(lambda feature: feature.encode(rows), self._features, len(rows))
        arrays, unknown = self._blank(len(rows)), Counter[str]()
        for n, block in enumerate(blocks):
            self._fill(arrays, n, block)
            unknown.update(block.unknown)
            dropped.update(block.dropped)
        arrays = {name: torch.from_numpy(array).T.contiguous().numpy() for name, array in arrays.items()}
        if labelled:
            arrays["labels"] = label_values(self._labels, rows).astype(np.float32)
        return Encoded(arrays, +unknown)

    def _blank(self, rows: int) -> dict[str, np.ndarray]:
        """As [width, rows], so that each feature writes to one stretch of memory."""
        arrays = {name: np.empty((width, rows), DTYPES[name]) for name, width in self._widths.items()}
        if "values" in arrays:
            arrays["values"].fill(1)
        return arrays

    def _fill(self, arrays: dict[str, np.ndarray], feature: int, block: Block) -> None:
        for name, start, found in (
            ("ids", self._first_slots[feature], block.ids),
            ("values", self._first_slots[feature], block.values),
            ("dense", self._first_dense[feature], block.dense),
        ):
            if found is not None:
                arrays[name][start : start + found.shape[1]] = found.T


def _warn_of_dropped(source: str, dropped: Counter[str]) -> None:
    for name, count in dropped.items():
        if count:
            _log.warning(f"{source}: {count:,} values of {name!r} did not fit in its slots")


def _saved(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
