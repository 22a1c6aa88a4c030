"""The contents of a checkpoint: a flat dict of NumPy arrays and JSON values, under dotted keys."""

from collections.abc import Mapping
from typing import Any

State = dict[str, Any]
"""A flat dict of NumPy arrays and JSON values, under dotted keys."""


def nested(prefix: str, state: Mapping[str, Any]) -> State:
    """Return `state` with `prefix` and a dot before each key.

    Args:
        prefix: The name of the section, such as `optimizer`.
        state: The section's values.
    """
    return {f"{prefix}.{name}": value for name, value in state.items()}


def section(prefix: str, state: Mapping[str, Any]) -> State:
    """Return the values under `prefix`, with the prefix removed from their keys. This is the inverse of `nested`.

    Args:
        prefix: The name of the section.
        state: A state with dotted keys.
    """
    return {name[len(prefix) + 1 :]: value for name, value in state.items() if name.startswith(f"{prefix}.")}
