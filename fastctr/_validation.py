"""Settings, checked by pydantic against the annotations of the class that takes them."""

import difflib
import inspect
import json
import typing
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Factor = Annotated[float, Field(gt=0, le=1)]

# pydantic's kinds of error, in the words of a config file.
_WANTED = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "string_type": "a string",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a table",
    "literal_error": "{expected}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:,.0f}",
    "too_short": "a list of {min_length} or more",
}


def check_keys(given: Iterable[str], known: Collection[str], owner: str) -> None:
    for key in given:
        if key not in known:
            raise ValueError(f"{owner} has no key {key!r}: {suggestion(key, known)}")


def check_values(kind: type, values: Mapping[str, Any], prefix: str = "") -> None:
    """Raises unless JSON can hold each value, and it fits the annotation of that argument of `kind`.

    An annotation may say what it wants, as the `description` of its `Field`.
    """
    hints = _hints(kind)
    for key, value in values.items():
        hint = hints.get(key, Any)
        try:
            _adapter(hint).validate_json(json.dumps(value, default=_as_dict))
        except ValidationError as error:
            raise ValueError(f"{prefix}{key} must be {_wanted(hint, error)}, got {value!r}") from None
        except TypeError:
            wanted = _description(hint) or "made of numbers, strings, truth values, lists and tables"
            raise ValueError(f"{prefix}{key} must be {wanted}, got {value!r}") from None


def check_fields(settings: Any, prefix: str = "") -> None:
    """`check_values`, for the fields of a dataclass that are not at their defaults."""
    kind = type(settings)
    changed = {key: value for key, value in vars(settings).items() if value is not getattr(kind, key, ...)}
    check_values(kind, changed, prefix)


def suggestion(word: object, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(word), known, 1, 0.75)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known) or 'none'}"


@cache
def _hints(kind: type) -> dict[str, Any]:
    """A user's class may name types that exist only for a type checker. It then has no annotations."""
    try:
        return typing.get_type_hints(inspect.getattr_static(kind, "__init__"), include_extras=True)
    except NameError:
        return {}


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))
    except PydanticUserError:  # a type that no config can spell
        return TypeAdapter(Any)


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError
    return dict(value)


def _description(hint: Any) -> str | None:
    return getattr(getattr(hint, "__metadata__", [None])[-1], "description", None)


def _wanted(hint: Any, error: ValidationError) -> str:
    """A union gives an error for each of its members."""
    phrases = []
    for each in error.errors():
        pattern = _WANTED.get(each["type"])
        phrase = pattern.format(**each.get("ctx", {})) if pattern else f"valid ({each['msg']})"
        inside_list = any(isinstance(step, int) for step in each["loc"])
        phrases.append(f"a list, each entry {phrase}" if inside_list else phrase)
    return _description(hint) or " or ".join(dict.fromkeys(phrases))
