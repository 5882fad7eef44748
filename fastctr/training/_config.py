"""The settings of a run: a TOML file or a dict of tables, checked against annotations."""

import dataclasses
import difflib
import inspect
import math
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from ._cooperate import Rule

_T = TypeVar("_T")
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Data:
    """[data]: which columns mean what, how files are read, and how the rows are split."""

    label: str | int | None = None
    positive: str | float | bool | None = None
    regression: bool = False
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
    valid_fraction: float = 0.1
    test_fraction: float = 0.1

    def __post_init__(self) -> None:
        require(self, "data", "at least 0 and below 1", lambda x: 0 <= x < 1, "valid_fraction test_fraction")

    def reading(self) -> dict[str, Any]:
        """The keywords of `fastctr.data.read` that are set."""
        keys = ("format", "header", "delimiter", "columns", "skip", "quote", "decimal", "encoding")
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}

    def names(self) -> list[str]:
        """The columns that are given by name, and so tell a header."""
        return [
            key for key in (self.label, self.user, self.item) if isinstance(key, str) and not key.isdecimal()
        ]

    def reading_like(self, layout: dict[str, Any]) -> dict[str, Any]:
        """Those for a later file. Names that replaced a header's replace its too."""
        renamed = None if layout.get("header") is False else self.columns
        return {"like": layout, "delimiter": self.delimiter, "columns": renamed}


@dataclass(frozen=True)
class Training:
    """[training]."""

    seed: int = 0
    epochs: int = 100
    batch_size: int | None = None
    optimizer: Literal["adam", "adagrad", "sgd"] = "adam"
    learning_rate: float = 1e-3
    table_learning_rate: float | None = None
    l1: float = 0.0
    l2: float = 0.0
    network_l1: float = 0.0
    network_l2: float = 0.0
    clip_norm: float | None = None
    monitor: str | None = None
    validations: int = 1
    patience: int = 5
    min_delta: float = 0.0
    plateau_factor: float = 1.0
    unknown_rate: float | None = None
    online: bool = False
    pretrain_epochs: int = 0
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    device: str | None = None
    checkpoint_steps: int = 10_000

    def __post_init__(self) -> None:
        for wanted, holds, keys in (
            ("at least 1", lambda x: x >= 1, "epochs batch_size validations patience checkpoint_steps"),
            ("at least 0", lambda x: x >= 0, "seed pretrain_epochs l1 l2 network_l1 network_l2 min_delta"),
            ("above 0", lambda x: x > 0, "learning_rate table_learning_rate clip_norm"),
            ("at least 0 and below 1", lambda x: 0 <= x < 1, "unknown_rate"),
            ("above 0 and at most 1", lambda x: 0 < x <= 1, "plateau_factor"),
        ):
            require(self, "training", wanted, holds, keys)
        if self.online and (self.pretrain_epochs or self.epochs not in (1, Training.epochs)):
            raise ValueError("[training] online makes one pass, so it takes no epochs or pretrain_epochs")


@dataclass(frozen=True)
class Pcrec:
    """[pcrec]: the second peer's rate, as a multiple of the first's, and the options of `cooperate`."""

    rate_ratio: float = 0.5
    method: Literal["layer", "parameter"] = "layer"
    criterion: Literal["entropy", "l1"] = "entropy"
    alpha: float = 30.0
    bins: int = 10
    gamma: float | None = None
    percentile: float | None = None
    only: list[str] | None = None

    def __post_init__(self) -> None:
        require(self, "pcrec", "above 0", lambda x: x > 0, "rate_ratio")
        self.rule()

    def rule(self) -> Rule:
        return Rule(**{key: value for key, value in vars(self).items() if key != "rate_ratio"})


@dataclass(frozen=True)
class Config:
    """The tables. Those that are plain dicts are the task's to check, with `section` or `check_options`.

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
        plain = dataclasses.asdict(self)
        return {name: plain[name] for name in _TABLES if plain[name] is not None}


_TABLES = [each.name for each in dataclasses.fields(Config) if each.name != "given"]


def read_config(source: ConfigSource, base: ConfigSource = None, **overrides: Mapping[str, Any]) -> Config:
    """The config in a TOML file or a dict, over `base`. Each override's values win unless None."""
    given: dict[str, Any] = {name: {} for name in _TABLES if name != "pcrec"} | _read_tables(source)
    for name, table in overrides.items():
        given.setdefault(name, {}).update({key: value for key, value in table.items() if value is not None})
    tables = _plain(given | {name: table | given.get(name, {}) for name, table in _read_tables(base).items()})
    for name, kind in (("data", Data), ("training", Training), ("pcrec", Pcrec)):
        if name in tables:
            tables[name] = section(kind, tables[name], name)
    return Config(**tables, given=_plain(given))


def _read_tables(source: ConfigSource) -> dict[str, Any]:
    """A copy of the tables, with only their names checked."""
    tables = {} if source is None else source if isinstance(source, Mapping) else _read_toml(source)
    for name, table in tables.items():
        if not isinstance(table, Mapping):
            raise ValueError(f"the config has {name} outside its tables, which are [{'], ['.join(_TABLES)}]")
        if name not in _TABLES:
            raise ValueError(f"the config has no table [{name}]: {suggestion(name, _TABLES)}")
    return {name: dict(table) for name, table in tables.items()}


def _plain(value: Any) -> Any:
    """With Python's numbers in the place of NumPy's, so that JSON can hold it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    with open(os.fspath(path), "rb") as file:
        try:
            return tomllib.loads(file.read().decode("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from None


def section(kind: type[_T], table: Mapping[str, Any], name: str) -> _T:
    """The dataclass `kind`, built from the table `name`."""
    check_options(kind, table, name)
    return kind(**table)


def check_options(kind: type, table: Mapping[str, Any], name: str, reserved: Collection[str] = ()) -> None:
    """Raises unless each key is an optional argument of the class, not `reserved`, and of its type."""
    check_keys(kind, table, name, reserved)
    hints = typing.get_type_hints(
        kind if dataclasses.is_dataclass(kind) else inspect.getattr_static(kind, "__init__")
    )
    for key, value in table.items():
        if not _fits(value, hints[key]):
            raise ValueError(f"[{name}] {key} must be {_spelled(hints[key])}, got {value!r}")


def check_keys(kind: type, table: Mapping[str, Any], name: str, reserved: Collection[str] = ()) -> None:
    known = [key for key in defaults(kind) if key not in reserved]
    for key in table:
        if key not in known:
            owner = f"[model] of {kind.__name__}" if name == "model" else f"[{name}]"
            raise ValueError(f"{owner} has no key {key!r}: {suggestion(key, known)}")


def defaults(kind: type) -> dict[str, Any]:
    """The optional arguments of a class."""
    parameters = inspect.signature(kind).parameters
    return {key: p.default for key, p in parameters.items() if p.default is not p.empty}


def require(table: object, name: str, wanted: str, holds: Callable[[Any], bool], keys: str) -> None:
    """Raises unless `holds` is true of each of the space-separated keys that is not None."""
    for key in keys.split():
        if (value := getattr(table, key)) is not None and not holds(value):
            raise ValueError(f"[{name}] {key} must be {wanted}, got {value!r}")


def suggestion(word: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(word), known, 1, 0.75)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


_WORDS = {bool: "true or false", int: "an integer", float: "a finite number", str: "a string"}


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, member) for member in arguments)
    if origin is Literal:
        return value in arguments
    if origin is not None:
        return isinstance(value, list | tuple) and all(_fits(item, arguments[0]) for item in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool) and math.isfinite(value)
    return hint is Any or isinstance(value, hint)


def _spelled(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_spelled(member) for member in arguments if member is not type(None))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is not None:
        return f"a list, each entry {_spelled(arguments[0])}"
    return _WORDS.get(hint, "a value")
