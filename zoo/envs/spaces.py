"""Any Gymnasium space as a flat list of array-valued leaves."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from zoo.utils.errors import ZooError, name_option

Space = spaces.Space[Any]
Array = NDArray[Any]
Key = str | int

ACTION_MASK = "action_mask"
# Smaller grids have too few cells for strided convolutions, and learn well as vectors.
MIN_IMAGE_SIDE = 16
# Environments write "no bound" as infinity or as a huge number such as float32's maximum.
MAX_FINITE_BOUND = 1e15


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a possibly nested space, named after its path: `obs`, `obs.goal`, `action.0`."""

    watched_state = ()  # It caches only constants, which the side-effect check may ignore.

    name: str
    path: tuple[Key, ...]
    space: Space

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.space.shape or ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def kind(self) -> Literal["real", "image", "integer", "binary"]:
        if isinstance(self.space, spaces.MultiBinary):
            return "binary"
        if not isinstance(self.space, spaces.Box):
            return "integer"
        is_pixels = self.space.dtype == np.uint8 and len(self.shape) == 2
        is_grid = is_pixels or (len(self.shape) == 3 and bool(self.bounded.all()))
        return "image" if is_grid and sorted(self.shape)[-2] >= MIN_IMAGE_SIDE else "real"

    @property
    def is_choice(self) -> bool:
        return not isinstance(self.space, spaces.Box)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of raw observations: float64 where float32 would round them."""
        needs_float64 = self.kind == "real" and not np.can_cast(np.dtype(self.space.dtype), np.float32)
        return np.dtype(np.float64) if needs_float64 else self.stored_dtype

    @cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        """The dtype in buffers and frame stacks, after `Preprocessor.center`."""
        if self.kind == "integer":
            return np.dtype(np.int64)
        return np.dtype(np.uint8 if self.kind == "binary" or self.space.dtype == np.uint8 else np.float32)

    @property
    def bounded(self) -> Array:
        """Whether each dimension of a Box has a usable bound on both sides."""
        assert isinstance(self.space, spaces.Box)
        return np.asarray((self.space.low > -MAX_FINITE_BOUND) & (self.space.high < MAX_FINITE_BOUND))

    @cached_property
    def declared_range(self) -> Array:
        """`high - low` for each dimension of a Box; infinite where a bound is missing."""
        assert isinstance(self.space, spaces.Box)
        low, high = (np.where(self.bounded, bound, 0).astype(np.float64) for bound in (self.space.low, self.space.high))
        return np.where(self.bounded, high - low, np.inf)

    @cached_property
    def pixel_range(self) -> tuple[float, float]:
        """The lowest declared value of an image, and the width of its range."""
        assert isinstance(self.space, spaces.Box)
        low, high = float(self.space.low.min()), float(self.space.high.max())
        return low, high - low or 1.0

    @property
    def channel_axis(self) -> int | None:
        """0 or 2 for an image with three axes, and None for a matrix."""
        if len(self.shape) < 3:
            return None
        return 2 if self.shape[2] <= self.shape[0] else 0

    @property
    def choices(self) -> list[int]:
        """The number of values of each dimension of an integer or binary leaf."""
        if isinstance(self.space, spaces.Discrete):
            return [int(self.space.n)]
        if isinstance(self.space, spaces.MultiDiscrete):
            return list(self.space.nvec.ravel().tolist())
        return [2] * self.size

    @cached_property
    def start(self) -> Array:
        """The lowest value of each dimension of an integer or binary leaf."""
        return np.broadcast_to(getattr(self.space, "start", 0), self.shape).astype(np.int64)

    @cached_property
    def stop(self) -> Array:
        """One more than the highest value of each dimension of an integer or binary leaf."""
        return np.asarray(self.start + np.reshape(self.choices, self.shape))

    def is_in_range(self, batch: Array) -> bool:
        """Whether every value of an integer leaf is one of its choices."""
        return bool(((batch >= self.start) & (batch < self.stop)).all())

    def get_value(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value

    def split_rows(self, batch: Array) -> Any:
        if self.shape or self.kind == "integer":
            return batch
        return [np.asarray(number) for number in batch]  # A scalar Box holds arrays, not numbers.


class Layout:
    """Flattens values of a space into leaves and nests them again, in a fixed order."""

    def __init__(self, space: Space, name: str) -> None:
        self.space = space
        self.leaves = [Leaf(".".join([name, *map(str, path)]), path, child) for path, child in _iterate_leaves(space)]
        if not self.leaves:
            raise ZooError(f"The space {space} is empty, so there is nothing to learn from.")
        if len({leaf.name for leaf in self.leaves}) < len(self.leaves):
            raise ZooError(f"Two leaves of {space} have the same dotted name. Rename a key.")
        self.is_nested = bool(self.leaves[0].path)

    def nest(self, values: Sequence[Any]) -> Any:
        """Arrange one value per leaf in the space's dicts and tuples."""
        return _rebuild(self.space, iter(values), dict, tuple) if self.is_nested else values[0]

    def nest_spaces(self, leaf_spaces: Sequence[Space]) -> Space:
        """Return a space with the same structure, and `leaf_spaces` as its leaves."""
        nested: Space = _rebuild(self.space, iter(leaf_spaces), lambda items: spaces.Dict(list(items)), spaces.Tuple)
        return nested

    def unbatch(self, batches: Sequence[Array]) -> Any:
        """Convert one `[batch, *leaf.shape]` array per leaf to a sequence of `batch` values of the space."""
        if not self.is_nested:
            return self.leaves[0].split_rows(batches[0])
        columns = [leaf.split_rows(batch) for leaf, batch in zip(self.leaves, batches, strict=True)]
        return [self.nest(row) for row in zip(*columns, strict=True)]


def get_observed_leaves(observation_space: Space, action_space: Space, action_mask: bool) -> list[Leaf]:
    """Return the leaves of a policy's input. With `action_mask`, the mask is one more leaf, at the end."""
    leaves = Layout(observation_space, "obs").leaves
    if not action_mask:
        return leaves
    choices = sum(sum(leaf.choices) for leaf in Layout(action_space, "action").leaves if leaf.is_choice)
    if not choices:
        raise ZooError(f"action_mask needs discrete actions, and this environment has {action_space}.")
    return [*leaves, Leaf(ACTION_MASK, (), spaces.MultiBinary(choices))]


def _iterate_leaves(space: Space, path: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Key, ...], Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _iterate_leaves(child, (*path, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise ZooError(
            f"{type(space).__name__} spaces have no fixed array shape. "
            f"Convert it to a Box, a Discrete, or a Dict of those with {name_option('wrappers', '--wrapper')}."
        )


def _rebuild(space: Space, values: Iterator[Any], as_dict: Callable[..., Any], as_tuple: Callable[..., Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return as_dict((key, _rebuild(child, values, as_dict, as_tuple)) for key, child in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return as_tuple([_rebuild(child, values, as_dict, as_tuple) for child in space.spaces])
    return next(values)
