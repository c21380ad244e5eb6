"""Turns nested dataclasses and named tuples of arrays into named arrays, and back."""

from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

Arrays = dict[str, np.ndarray]
T = TypeVar("T")


def flattened(value: Any, name: str) -> Arrays:
    """Returns a value's arrays and numbers, each named by its path, such as "name.field.field".

    A value with a method `folded` is stored in the form that this returns. None and empty
    tuples are left out.
    """
    if _is_nothing(value):
        return {}
    if hasattr(value, "folded"):
        value = value.folded()
    names = _field_names(value)
    if not names:
        return {name: np.asarray(value)}
    parts = (flattened(getattr(value, each), f"{name}.{each}") for each in names)
    return {path: array for part in parts for path, array in part.items()}


def restored(example: T, name: str, arrays: Arrays) -> T:
    """Reverses `flattened`, given any value of the same form. Raises `KeyError` for another."""
    if _is_nothing(example):
        if any(f"{path}.".startswith(f"{name}.") for path in arrays):
            raise KeyError(name)
        return example
    if hasattr(example, "folded"):
        example = example.folded()
    names = _field_names(example)
    if names:
        parts = (restored(getattr(example, each), f"{name}.{each}", arrays) for each in names)
        return type(example)(*parts)
    array: Any = arrays[name]
    return array if isinstance(example, np.ndarray) else array.item()


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def _field_names(value: Any) -> list[str]:
    if is_dataclass(value):
        return [each.name for each in fields(value)]
    return list(getattr(value, "_fields", ()))
