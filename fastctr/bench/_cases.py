"""Which rows of the catalog to run, and at which configs: the catalog's own, or with the user's values."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._catalog import CATALOG, Config, Row

_AXES = ("batch", "fields", "dim")


@dataclass(frozen=True)
class Case:
    row: Row
    config: Config

    @property
    def shape(self) -> str:
        """The config in short, as in `512x39x16 layers=128,128`."""
        axes = "x".join(str(self.config[key]) for key in _AXES if key in self.config)
        rest = (f"{key}={as_typed(value)}" for key, value in self.config.items() if key not in _AXES)
        return " ".join([axes, *rest])

    def __str__(self) -> str:
        return f"{self.row.name} {self.shape}"


def as_typed(value: Any) -> str:
    """A config's value as it is typed on the command line."""
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value).lower()


def _defaults(row: Row) -> Config:
    parameters = inspect.signature(row.inputs).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def known_values(row: Row) -> dict[str, list[Any]]:
    """Each key that the op's configs may have, with the values that the catalog gives it."""
    values: dict[str, list[Any]] = {}
    for config in (*row.configs, *row.options, _defaults(row)):
        for key, value in config.items():
            values.setdefault(key, []).append(value)
    return values


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _parse(row: Row, key: str, text: str) -> Any:
    """Reads a value of the kind that the catalog has under this key: a size, a list of sizes or a choice."""
    known = known_values(row)[key]
    many = isinstance(known[0], tuple | list)
    if many or type(known[0]) is int:
        parts = text.split(",") if many else [text]
        if all(part.strip().isdecimal() and int(part) > 0 for part in parts):
            return tuple(map(int, parts)) if many else int(text)
        expected = "positive integers separated by commas" if many else "a positive integer"
    else:
        choices = {as_typed(value): value for value in known}
        if text.lower() in choices:
            return choices[text.lower()]
        expected = " or ".join(choices)
    raise ValueError(f"{flag(key)} of {row.name} must be {expected}, got {text!r}")


def select(
    names: Sequence[str] = (),
    overrides: Mapping[str, Sequence[str]] | None = None,
    first_only: bool = False,
    scales: Sequence[int] = (1,),
) -> list[Case]:
    """The named ops, or all, with each combination of `overrides` laid over each of their configs.

    Each of `scales` multiplies the configs' own batches, and not one of `overrides`.
    """
    overrides = overrides or {}
    for name in names:
        if name not in CATALOG:
            raise ValueError(f"there is no op {name!r}; the ops are {', '.join(CATALOG)}")
    rows = [CATALOG[name] for name in dict.fromkeys(names or CATALOG)]
    for key in overrides:
        if not any(key in known_values(row) for row in rows):
            raise ValueError(f"{flag(key)} does not apply to {', '.join(row.name for row in rows)}")

    cases = []
    for row in rows:
        keys = [key for key in overrides if key in known_values(row)]
        values = [[_parse(row, key, text) for text in overrides[key]] for key in keys]
        defaults = _defaults(row).items()
        for base, scale, chosen in itertools.product(
            row.configs[: 1 if first_only else None], scales, itertools.product(*values)
        ):
            config = base | {"batch": base["batch"] * scale} | dict(zip(keys, chosen, strict=True))
            case = Case(row, {key: value for key, value in config.items() if (key, value) not in defaults})
            if case not in cases:
                cases.append(case)
    return cases
