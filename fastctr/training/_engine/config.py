"""The settings of a run: a TOML file or a dict of tables."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field

from ..._validation import (
    Count,
    Factor,
    Natural,
    NotNegative,
    Positive,
    Share,
    check_fields,
    check_keys,
    suggestion,
)
from .._pcrec.merge import Rule
from .types import ConfigSource

_T = TypeVar("_T")
_READING = ("format", "header", "delimiter", "columns", "skip", "quote", "decimal", "encoding")
_Labels = Annotated[
    str | int | Annotated[list[str | int], Field(min_length=1)] | None,
    Field(description="a column, or a list of columns"),
]


@dataclass(frozen=True)
class Data:
    """[data]: which columns mean what, how files are read, and how the rows are split."""

    label: _Labels = None
    positive: str | float | bool | None = None
    regression: bool = False
    weight: str | None = None
    group: str | None = None
    negative_rate: Factor = 1.0
    valid_negative_rate: Factor | None = None
    test_negative_rate: Factor | None = None
    user: str | None = None
    item: str | None = None
    time: str | None = None
    format: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    columns: list[str] | None = None
    skip: int | None = None
    quote: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    split: Literal["random", "ordered"] | None = None
    valid_fraction: Share = 0.1
    test_fraction: Share = 0.1

    def __post_init__(self) -> None:
        check_fields(self, "[data] ")

    def reading(self) -> dict[str, Any]:
        """The keywords of `fastctr.data.read` that are set."""
        return {key: getattr(self, key) for key in _READING if getattr(self, key) is not None}

    def labels(self) -> list[str | int | None]:
        """One or more. None is the default column."""
        return list(self.label) if isinstance(self.label, list) else [self.label]

    def names(self) -> list[str]:
        """The columns that are given by name, and so tell a header."""
        keys = (*self.labels(), self.user, self.item)
        return [key for key in keys if isinstance(key, str) and not key.isdecimal()]

    def reading_like(self, layout: dict[str, Any]) -> dict[str, Any]:
        """Those for a later file. Names that replaced a header's replace its too."""
        renamed = None if layout.get("header") is False else self.columns
        return {"like": layout, "delimiter": self.delimiter, "columns": renamed}


@dataclass(frozen=True)
class Training:
    """[training]."""

    seed: Natural = 0
    epochs: Count = 100
    batch_size: Count | None = None
    optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    learning_rate: Positive = 1e-3
    table_learning_rate: Positive | None = None
    l1: NotNegative = 0.0
    l2: NotNegative = 0.0
    network_l1: NotNegative = 0.0
    network_l2: NotNegative = 0.0
    clip_norm: Positive | None = None
    monitor: str | None = None
    validations: Count = 1
    patience: Count = 5
    min_delta: NotNegative = 0.0
    plateau_factor: Factor = 1.0
    unknown_rate: Share | None = None
    online: bool = False
    pretrain_epochs: Natural = 0
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    device: str | None = None
    checkpoint_steps: Count = 10_000

    def __post_init__(self) -> None:
        check_fields(self, "[training] ")
        if self.online and (self.pretrain_epochs or self.epochs not in (1, Training.epochs)):
            raise ValueError("[training] online makes one pass, so it takes no epochs or pretrain_epochs")


@dataclass(frozen=True)
class Pcrec:
    """[pcrec]: the second peer's rate, as a multiple of the first's, and the options of `cooperate`."""

    rate_ratio: Positive = 0.5
    method: Literal["layer", "parameter"] = "layer"
    criterion: Literal["entropy", "l1"] = "entropy"
    alpha: float = 30.0
    bins: int = 10
    gamma: float | None = None
    percentile: float | None = None
    only: list[str] | None = None

    def __post_init__(self) -> None:
        check_fields(self, "[pcrec] ")
        self.rule()

    def rule(self) -> Rule:
        return Rule(**{key: value for key, value in vars(self).items() if key != "rate_ratio"})


@dataclass(frozen=True)
class Config:
    """The tables. Those that are plain dicts are the task's to check.

    Attributes:
        given: for each table, the keys that the user gave, with their values. No default is among them. It
            has "pcrec" only if that table was given, and every other table even if it is empty.
    """

    data: Data = field(default_factory=Data)
    training: Training = field(default_factory=Training)
    pcrec: Pcrec | None = None
    model: dict[str, Any] = field(default_factory=dict)
    features: dict[str, Any] = field(default_factory=dict)
    matching: dict[str, Any] = field(default_factory=dict)
    given: dict[str, dict[str, Any]] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if (self.pcrec or self.training.online) and self.training.validations > 1:
            raise ValueError(
                "[training] validations must be 1 with [pcrec] or online, which go by whole epochs"
            )
        if self.pcrec and self.training.online:
            raise ValueError("[pcrec] merges after each epoch, so it does not go with [training] online")

    def tables(self) -> dict[str, Any]:
        """As plain values, which `read_config` takes back."""
        tables = dataclasses.asdict(self)
        return {name: tables[name] for name in _TABLES if tables[name] is not None}


_TABLES = [each.name for each in dataclasses.fields(Config) if each.name != "given"]


def read_config(source: ConfigSource, base: ConfigSource = None, **overrides: Mapping[str, Any]) -> Config:
    """The config in a TOML file or a dict, over `base`. Each override's values win unless None."""
    given: dict[str, Any] = {name: {} for name in _TABLES if name != "pcrec"} | read_tables(source)
    for name, table in overrides.items():
        given.setdefault(name, {}).update({key: value for key, value in table.items() if value is not None})
    tables = plain(given | {name: table | given.get(name, {}) for name, table in read_tables(base).items()})
    for name, kind in (("data", Data), ("training", Training), ("pcrec", Pcrec)):
        if name in tables:
            tables[name] = section(kind, tables[name], name)
    return Config(**tables, given=plain(given))


def read_tables(source: ConfigSource) -> dict[str, Any]:
    """A copy of the tables, with only their names checked."""
    tables = {} if source is None else source if isinstance(source, Mapping) else _read_toml(source)
    for name, table in tables.items():
        if not isinstance(table, Mapping):
            raise ValueError(f"the config has {name} outside its tables, which are [{'], ['.join(_TABLES)}]")
        if name not in _TABLES:
            raise ValueError(f"the config has no table [{name}]: {suggestion(name, _TABLES)}")
    return {name: dict(table) for name, table in tables.items()}


def section(kind: type[_T], table: Mapping[str, Any], name: str) -> _T:
    """The dataclass `kind`, which checks its own values, built from the table `name`."""
    check_keys(table, vars(kind)["__dataclass_fields__"], f"[{name}]")
    return kind(**table)


def plain(value: Any) -> Any:
    """As JSON would give it back: with lists for tuples, and Python's numbers for NumPy's."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads(text)


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(os.fspath(path), "rb") as file:
        try:
            return parse_toml(file.read().decode("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from None
