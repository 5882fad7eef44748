"""The packages of the `train` extra, which the functions that need them import only when called."""

import importlib.util

_ALWAYS = ("filelock", "pyarrow", "pydantic", "safetensors")


def require_extra(*modules: str) -> None:
    """Raises unless those that every command needs are there, and `modules` too."""
    missing = [name for name in (*_ALWAYS, *modules) if importlib.util.find_spec(name) is None]
    if missing:
        raise ModuleNotFoundError(f"this needs packages of the train extra: pip install {' '.join(missing)}")
