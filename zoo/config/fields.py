"""Field types for settings, which parse values as users type them."""

from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from enum import Flag
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, WrapSerializer

MAX_COUNT = 2**63 - 1
MAX_WIDTH = 2**14
MAX_LAYERS = 64
SUFFIXES = {"k": "e3", "m": "e6"}

T = TypeVar("T")


def parse_count(value: Any) -> int:
    """`100000`, `100_000`, `1e5` and `100k` are the same number."""
    text = str(value).strip().lower()
    try:
        number = Decimal(text[:-1] + SUFFIXES[text[-1]] if text[-1:] in SUFFIXES else text)
        if not -MAX_COUNT <= number <= MAX_COUNT:
            raise ValueError("is too large")
        if number == number.to_integral_value():
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError("should be a whole number, such as 100000, 1e5 or 100k")


def parse_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() in ("auto", "none", "null", "~", "") else value


def _parse_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int) else value


Count = Annotated[int, BeforeValidator(parse_count), Field(ge=0)]
"""An integer from 0, such as `100k`."""
Positive = Annotated[int, BeforeValidator(parse_count), Field(ge=1)]
"""An integer from 1."""
Fraction = Annotated[float, Field(ge=0, le=1)]
"""A number from 0 to 1."""
NonNegative = Annotated[float, Field(ge=0)]
"""A number from 0."""
Width = Annotated[Positive, Field(le=MAX_WIDTH)]
Layers = Annotated[tuple[Width, ...], BeforeValidator(_parse_list), Field(max_length=MAX_LAYERS)]
"""Layer widths, such as `[64,64]`."""
Texts = Annotated[tuple[str, ...], BeforeValidator(_parse_list)]
"""A list of strings, or one string with commas."""
Maybe = Annotated[T | None, BeforeValidator(parse_none)]
"""A value, or `none`."""
Auto = Annotated[Maybe[T], WrapSerializer(lambda value, write: "auto" if value is None else write(value))]
"""A value, or `auto` (held as None) for one that follows from the rest of the run."""


@dataclass(frozen=True)
class Range:
    """The interval from `low` to `high` that tuning searches, on a logarithmic scale if `log`."""

    low: float
    high: float
    log: bool = False


SearchDomain = Range | tuple[Any, ...]


@dataclass(frozen=True)
class Search:
    """Marks a setting that tuning varies, over a range or among choices."""

    space: SearchDomain


class Category(Flag):
    """What a setting means to the core, beyond its value."""

    RUN = 1
    """It shapes a run and not its agent, so a run that starts from the agent doesn't inherit it."""
    EVALUATION = 2 | RUN
    """It changes only how the run is evaluated, so reports pool runs that differ in it."""
    LOGGING = 4 | RUN
    """It changes only what is logged and checkpointed, so reports and reproduction commands ignore it."""
    OPTION = 8 | RUN
    """`zoo train` has an option of its name."""
    FIXED = 16
    """It fixes saved tensors or the meaning of stored experience, so a resumed run can't change it."""


def setting(
    default: Any, help: str, search: SearchDomain | None = None, *, category: Category | None = None, **limits: Any
) -> Any:
    """Declare a field of a settings class.

    Args:
        default: Its value where no preset or user gives one.
        help: One sentence, which `zoo info` shows.
        search: The `Range` or the choices that `zoo tune` searches.
        category: What else the core must know of it.
        **limits: pydantic's constraints, such as `le=1`.
    """
    field: Any = Field(default, description=help, **limits)
    field.metadata += [each for each in (search and Search(search), category) if each]
    return field
