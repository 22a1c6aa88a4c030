import pytest

from zoo.utils.formatting import format_number


@pytest.mark.parametrize(
    ("value", "magnitude", "expected"),
    [
        (500, None, "500.0"),
        (-8.6, None, "-8.60"),
        (0.96, None, "0.960"),
        (2e-5, None, "2.00e-05"),
        (2e12, None, "2.00e+12"),
        (0, None, "0.00"),
        (0.04, 500, "0.0"),
        (float("-inf"), None, "-inf"),
    ],
)
def test_format_number_keeps_significant_digits(value, magnitude, expected):
    assert format_number(value, magnitude) == expected
