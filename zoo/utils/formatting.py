"""Formatting measured numbers for display."""

import math

SIGNIFICANT_DIGITS = 3
MIN_FIXED_POINT, MAX_FIXED_POINT = 1e-3, 1e9


def format_number(value: float, magnitude: float | None = None) -> str:
    """Format with at least three significant digits and one decimal: `500.0`, `0.960`, `2.00e-05`.

    `magnitude` sets the precision instead of the value's own, so that a mean and its std have the same digits.
    """
    magnitude = abs(value if magnitude is None else magnitude)
    if not 0 < magnitude < math.inf:
        return f"{value:.2f}"
    if not MIN_FIXED_POINT <= magnitude < MAX_FIXED_POINT:
        return f"{value:.{SIGNIFICANT_DIGITS - 1}e}"
    return f"{value:.{max(1, SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(magnitude)))}f}"
