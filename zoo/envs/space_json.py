"""Spaces as plain JSON data, so that an agent loads without its environment."""

import math
from enum import Enum
from typing import Any

import numpy as np
from gymnasium import spaces

from zoo.envs.spaces import Array, Space
from zoo.utils.errors import ZooError, name_option

MAX_DEPTH = 16
MAX_ELEMENT_COUNT = 2**24
DTYPES = ["bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
DTYPES += ["float16", "float32", "float64"]


def space_to_json(space: Space) -> dict[str, Any]:
    """Serialise `space`. One that `space_from_json` would reject is an error, since its agent could never load."""
    data = _write_space(space)
    try:
        space_from_json(data)
    except ZooError as error:
        option = name_option("wrappers", "--wrapper")
        raise ZooError(f"An agent can't be saved with this space: {error}. Change it with {option}.") from None
    return data


def _write_space(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        # Pairs keep the order and the type of the keys, which a JSON object need not.
        pairs = [[_write_key(key), _write_space(child)] for key, child in space.spaces.items()]
        return {"type": "Dict", "spaces": pairs}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [_write_space(child) for child in space.spaces]}
    layout = {"shape": [int(size) for size in space.shape or ()], "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **layout, "low": _write_array(space.low), "high": _write_array(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **layout, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **layout, "n": _write_array(space.nvec), "start": _write_array(space.start)}
    assert isinstance(space, spaces.MultiBinary)
    # Gymnasium treats MultiBinary(3) and MultiBinary([3]) as unequal.
    return {"type": "MultiBinary", **layout, "n": space.n if isinstance(space.n, int) else layout["shape"]}


def _write_key(key: Any) -> Any:
    """Encode a tuple as a list, and bytes as an object. `str(key)` must round-trip too, as it names weights."""
    if isinstance(key, np.generic):
        key = key.item()
    if type(key) is tuple and not any(isinstance(item, np.generic | Enum) for item in key):
        return [_write_key(item) for item in key]
    if type(key) is bytes:
        return {"bytes": key.hex()}
    plain = key.value if isinstance(key, Enum) else key
    is_json = plain is None or isinstance(plain, str | int) or (isinstance(plain, float) and math.isfinite(plain))
    if not (is_json and plain == key and str(plain) == str(key)):
        raise ZooError(f"An agent can't be saved with the Dict key {key!r}. Use text, numbers or tuples of those.")
    return plain


def _read_key(data: Any) -> Any:
    if isinstance(data, dict):
        return bytes.fromhex(data["bytes"])
    return tuple(map(_read_key, data)) if isinstance(data, list) else data


def space_from_json(data: Any) -> Space:
    """Rebuild a space from untrusted data, rejecting it before any large allocation."""
    try:
        return _SpaceReader().read(data, depth=0)
    except (AssertionError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ZooError(f"a space is malformed ({type(error).__name__}: {str(error)[:200]})") from error


class _SpaceReader:
    def __init__(self) -> None:
        self.element_count = 0

    def read(self, data: Any, depth: int) -> Space:
        if depth > MAX_DEPTH:
            raise ZooError(f"a space is nested more than {MAX_DEPTH} deep")
        if data["type"] == "Dict":
            return spaces.Dict([(_read_key(key), self.read(child, depth + 1)) for key, child in data["spaces"]])
        if data["type"] == "Tuple":
            return spaces.Tuple([self.read(child, depth + 1) for child in data["spaces"]])
        shape = tuple(data["shape"])
        if data["dtype"] not in DTYPES or not all(type(size) is int and size > 0 for size in shape):
            raise ValueError("invalid shape or dtype")
        dtype = np.dtype(data["dtype"]).type
        self._add_elements(math.prod(shape))
        if data["type"] == "Box":
            low, high = (_read_array(data[key], shape, dtype) for key in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
        if data["type"] == "MultiBinary":
            is_scalar = len(shape) == 1 and not isinstance(data.get("n"), list)  # Format 1 has no "n".
            return spaces.MultiBinary(shape[0] if is_scalar else shape)
        n, start = (_read_array(data[key], shape, dtype) for key in ("n", "start"))
        self._add_elements(int(n.sum(dtype=np.float64)))
        if data["type"] == "Discrete":
            return spaces.Discrete(n.item(), start=start.item(), dtype=dtype)
        if data["type"] == "MultiDiscrete":
            return spaces.MultiDiscrete(n, dtype=dtype, start=start)
        raise ValueError(f"unknown type {data['type']!r}")

    def _add_elements(self, element_count: int) -> None:
        self.element_count += abs(element_count)
        if self.element_count > MAX_ELEMENT_COUNT:
            raise ZooError(f"a space has more than {MAX_ELEMENT_COUNT:,} entries")


def _write_array(array: Array) -> Any:
    """Return one value if all are equal, as in an image, and a list otherwise. JSON has no infinity, so it is text."""
    flat = array.ravel()
    is_uniform = bool(flat.size and (flat == flat[0]).all())
    values = [value if math.isfinite(value) else str(value) for value in flat[: 1 if is_uniform else None].tolist()]
    return values[0] if is_uniform else values


def _read_array(values: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    array = np.array(values, dtype=dtype)
    return array.reshape(shape) if array.ndim else np.full(shape, array, dtype)
