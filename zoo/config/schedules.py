"""Settings that change over a run."""

import math
from dataclasses import dataclass
from typing import Any

from pydantic_core import core_schema


@dataclass(frozen=True)
class Schedule:
    """A straight line from `start` to `end` between the fractions `delay` and `share` of a run.

    It is written `3e-4` (constant), `3e-4..0`, `1..0.05@0.1` (reaching 0.05 a tenth of the way in), or
    `0..1@0.5..1` (rising over the second half).
    """

    start: float
    end: float
    share: float = 1.0
    delay: float = 0.0

    def at(self, progress: float) -> float:
        """Return the value at `progress`, which runs from 0 to 1 over the run."""
        return self.start + (self.end - self.start) * min(
            max(progress - self.delay, 0) / (self.share - self.delay), 1.0
        )

    @classmethod
    def parse(cls, value: Any) -> Schedule:
        """Return the schedule for a number or its text form. Raises `ValueError` for anything else."""
        if isinstance(value, Schedule):
            return value
        line, _, interval = str(value).partition("@")
        delay, _, share = interval.partition("..") if ".." in interval else ("0", "", interval or "1")
        start, dots, end = line.partition("..")
        try:
            schedule = cls(float(start), float(end if dots else start), float(share), float(delay))
        except ValueError:
            raise ValueError("should be a number, or a schedule such as 3e-4..0 or 1..0.05@0.1") from None
        if not (0 <= schedule.start < math.inf and 0 <= schedule.end < math.inf):
            raise ValueError("should be finite and at least 0")
        if not 0 < schedule.share <= 1:
            raise ValueError("should have a fraction of the run, after the @, above 0 and at most 1")
        if not 0 <= schedule.delay < schedule.share:
            raise ValueError("should have rising fractions of the run after the @, such as 0..1@0.5..1")
        return schedule

    def serialize(self) -> float | str:
        """Return the number or the text from which `parse` gives this schedule."""
        if self.start == self.end:
            return self.start
        interval = f"@{self.delay!r}..{self.share!r}" if self.delay else f"@{self.share!r}" * (self.share < 1)
        return f"{self.start!r}..{self.end!r}{interval}"

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        writer = core_schema.plain_serializer_function_ser_schema(cls.serialize)
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=writer)
