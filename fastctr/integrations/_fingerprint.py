"""A digest of what functions say, by which we know a peer's code whatever its version number.

It is taken from the syntax tree, since bytecode changes with each Python. Layout, comments, docstrings and
annotations do not count.
"""

import ast
import functools
import hashlib
import inspect
from collections.abc import Iterable
from typing import Any

_IGNORED = {"annotation", "returns", "type_comment", "kind", "ctx"}


def fingerprint(functions: Iterable[object]) -> str | None:
    """None if one of them is not a Python function, or has no source to read."""
    try:
        texts = [_text(function) for function in functions]
    except (AttributeError, OSError, SyntaxError, TypeError):
        return None
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]


@functools.cache
def _text(function: Any) -> str:
    source = inspect.getsource(function.__code__)  # given the function, it would look through a decorator
    if source[0].isspace():  # a string or a comment may start left of its method, which defeats `dedent`
        return _dump(ast.parse(f"if 1:\n{source}").body[0].body)  # type: ignore[attr-defined]
    return _dump(ast.parse(source).body)


def _dump(node: object) -> str:
    """Unlike `ast.dump`, the same in every Python: a field that a later one adds is empty, and left out."""
    if isinstance(node, list):
        kept = (n for n in node if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant)))
        return f"[{','.join(map(_dump, kept))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = sorted((k, v) for k, v in ast.iter_fields(node) if k not in _IGNORED and v not in (None, []))
    return f"{type(node).__name__}({','.join(f'{k}={_dump(v)}' for k, v in fields)})"
