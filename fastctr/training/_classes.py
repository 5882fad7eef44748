"""What the trainer reads from a model's class, be it one of `fastctr.models` or a user's own."""

import hashlib
import inspect
import json
from collections.abc import Collection, Iterator, Mapping
from types import CodeType
from typing import Any

from torch import nn

from .. import models
from .._validation import check_keys, check_values, suggestion
from ..models._recipe import Recipe


def model_class(model: str | type) -> type:
    """The class itself, or the built-in one of that name in any letter case."""
    if isinstance(model, type) and issubclass(model, nn.Module):
        return model
    if not isinstance(model, str):
        given = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise ValueError(f"model must be a name, or a subclass of torch.nn.Module, got {given}")
    classes = {known.lower(): getattr(models, known) for known in models.__all__}
    if model.lower() not in classes:
        raise ValueError(f"there is no model {model!r}: {suggestion(model.lower(), classes)}")
    return classes[model.lower()]


def is_built_in(kind: type) -> bool:
    return getattr(models, kind.__name__, None) is kind


def saved_class(manifest: Mapping[str, Any], given: str | type | None, folder: object) -> type:
    """The class of a folder's model. A folder names no code to import, so a user's own must be `given`."""
    name, own = manifest["model"], manifest.get("own_class", False)
    if given is None and own:
        raise ValueError(
            f"{folder} holds a model of your own class {name}: pass the class as model={name}, or on the "
            f"command line as --model your_module:{name}"
        )
    kind = model_class(name if given is None else given)
    if kind.__name__ != name or is_built_in(kind) == own:
        held, asked = _title(name, own), _title(kind.__name__, not is_built_in(kind))
        raise ValueError(f"{folder} holds another model: {held}, and not {asked}")
    return kind


def recipe_of(kind: type) -> Recipe:
    recipe = getattr(kind, "recipe", None)
    return recipe if isinstance(recipe, Recipe) else Recipe()


def defaults(kind: type) -> dict[str, Any]:
    """The optional arguments of a class, less any whose default a folder cannot hold."""
    parameters = _parameters(kind).values()
    return {each.name: each.default for each in parameters if _is_plain(each.default)}


def options_of(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """All that the model is built with. A folder saves them, so that a later default does not change it."""
    advised = recipe_of(kind).options
    accepted = advised if _takes_any_keyword(kind) else _parameters(kind)
    return defaults(kind) | {key: value for key, value in advised.items() if key in accepted} | dict(given)


def check_options(kind: type, given: Mapping[str, Any], reserved: Collection[str] = ()) -> None:
    """Raises unless `given` will do as the table [model]. The trainer supplies the `reserved` arguments."""
    parameters = {key: each for key, each in _parameters(kind).items() if key not in reserved}
    unknown = [key for key in given if key in reserved] if _takes_any_keyword(kind) else given
    check_keys(unknown, parameters, f"[model] of {kind.__name__}")
    check_values(kind, given, "[model] ")
    for key, value in given.items():
        if not _is_plain(value):
            raise ValueError(f"[model] {key} must be finite, got {value!r}")
    for key, each in parameters.items():
        if each.default is each.empty and key not in options_of(kind, given):
            raise ValueError(f"{kind.__name__} has no default for {key}: give it under [model]")


def takes_dense(kind: type, options: Mapping[str, Any]) -> bool:
    """Whether it has an MLP for them."""
    known = _passed_on(kind) | dict(options)
    return "num_dense" in known and bool(known.get("hidden", True))


def takes_num_labels(kind: type) -> bool:
    return "num_labels" in _parameters(kind) or "num_labels" in _passed_on(kind)


def fixed_num_labels(kind: type) -> int | None:
    """How many labels a CTR model predicts, or None if it is built for any number."""
    return None if takes_num_labels(kind) else getattr(kind, "num_labels", 1)


def has_nested_labels(kind: type) -> bool:
    return getattr(kind, "nested_labels", False)


def built(kind: type, *sizes: Any, options: Mapping[str, Any]) -> Any:
    """JSON has no tuples or enums, and only text as keys. So an option that was a default is that again."""
    arguments = dict(options)
    for key, default in defaults(kind).items():
        if key in options and json.dumps(options[key]) == json.dumps(default):
            arguments[key] = default
        elif isinstance(default, tuple) and isinstance(options.get(key), list):
            arguments[key] = tuple(options[key])
    try:
        return kind(*sizes, **arguments)
    except TypeError as error:
        if is_built_in(kind):
            raise
        raise ValueError(f"{kind.__name__}(fields, **{arguments}) failed: {error}") from error


def code_digest(kind: type) -> str:
    """Changes when a user's class is edited. It needs no source file, which a notebook lacks."""
    parts: list[object] = [defaults(kind), recipe_of(kind)]
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in ("torch", "fastctr", "builtins"):
            continue
        for name, member in vars(base).items():
            function = inspect.unwrap(getattr(member, "fget", member))
            if inspect.isfunction(function):
                parts += [
                    name,
                    *_instructions(function.__code__),
                    *filter(_is_plain, function.__defaults__ or ()),
                ]
            elif _is_plain(member) and not name.startswith("__"):
                parts += [name, member]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _instructions(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _passed_on(kind: type) -> dict[str, Any]:
    """The defaults of the built-in model to which a subclass may pass its keywords on."""
    base = next(filter(is_built_in, kind.__mro__), None) if _takes_any_keyword(kind) else None
    return {} if base is None else defaults(base)


def _title(name: str, own: bool) -> str:
    return f"your own class {name}" if own else name


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Those that have names, after the first, which takes the fields or the number of users."""
    found = list(inspect.signature(kind).parameters.values())[1:]
    return {each.name: each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def _takes_any_keyword(kind: type) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(kind).parameters.values())


def _is_plain(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True
