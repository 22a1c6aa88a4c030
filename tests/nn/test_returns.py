import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from zoo.nn import discounted_sums, generalized_advantages, masked_mean, n_step_returns, standardize


def parse_end_flags(ends):
    """Return `(terminated, ended)`, where `x` is a termination and `|` is a truncation."""
    return torch.tensor([end == "x" for end in ends]), torch.tensor([end != "." for end in ends])


def test_discounted_sums():
    sums = discounted_sums(torch.tensor([1.0, 2, 4, 8, 16]), torch.tensor([0.5, 0.5, 0, 0.25, 0.5]))
    assert sums.tolist() == [3, 4, 4, 12, 16]


@pytest.mark.parametrize(("gamma", "first"), [(0.0, 1), (0.5, 2), (1.0, 2000)])
def test_long_discounted_sums_neither_underflow_nor_divide_by_zero(gamma, first):
    sums = discounted_sums(torch.ones(2000), torch.full((2000,), gamma))
    assert (sums[0], sums[-1]) == (first, 1)


@pytest.mark.parametrize(
    ("ends", "n", "expected"),
    [
        ("....", 1, [6, 12, 19, 28]),
        ("....", 2, [7, 11.5, 18, 28]),
        ("....", 3, [6.75, 11, 18, 28]),
        ("....", None, [6.5, 11, 18, 28]),
        ("....", 9, [6.5, 11, 18, 28]),
        (".x..", 3, [2, 2, 18, 28]),
        (".|..", 3, [7, 12, 18, 28]),
        ("...x", None, [4, 6, 8, 8]),
        (".|.x", None, [7, 12, 8, 8]),
    ],
)
def test_n_step_returns(ends, n, expected):
    reward, next_value = torch.tensor([1.0, 2, 4, 8]), torch.tensor([10.0, 20, 30, 40])
    assert n_step_returns(reward, next_value, *parse_end_flags(ends), 0.5, n).tolist() == expected


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.text("..x|", min_size=1, max_size=12), st.integers(1, 13))
def test_n_step_returns_match_their_definition(ends, n):
    reward, next_value = torch.randn(2, len(ends), generator=torch.Generator().manual_seed(n))
    expected = []
    for start in range(len(ends)):
        last = start
        while last - start + 1 < n and ends[last] == "." and last + 1 < len(ends):
            last += 1
        bootstrap = 0 if ends[last] == "x" else 0.9 ** (last - start + 1) * next_value[last]
        expected.append(float(sum(0.9 ** (t - start) * reward[t] for t in range(start, last + 1)) + bootstrap))
    assert n_step_returns(reward, next_value, *parse_end_flags(ends), 0.9, n).tolist() == approx(expected, abs=1e-5)


def test_n_step_returns_are_independent_across_envs():
    ended = torch.tensor([[True, False], [False, False]])
    assert n_step_returns(torch.ones(2, 2), torch.zeros(2, 2), ended, ended, 0.5).tolist() == [[1, 1.5], [1, 1]]


@pytest.mark.parametrize(
    ("ends", "gae_lambda", "expected"),
    [
        ("...", 0.0, [1, 2, 4]),  # The one-step errors.
        ("...", 0.5, [1.75, 3, 4]),
        ("...", 1.0, [3, 4, 4]),
        (".|.", 1.0, [2, 2, 4]),  # A truncation bootstraps and ends the trace.
        (".x.", 1.0, [1, 0, 4]),
    ],
)
def test_generalized_advantages(ends, gae_lambda, expected):
    reward, value, next_value = torch.tensor([[1.0, 2, 3], [1, 2, 4], [2, 4, 10]])
    assert (
        generalized_advantages(reward, value, next_value, *parse_end_flags(ends), 0.5, gae_lambda).tolist() == expected
    )


def test_standardize_uses_sample_std_of_valid_steps():
    assert standardize(torch.tensor([1.0, 3, 5])).tolist() == approx([-1, 0, 1])
    assert standardize(torch.tensor([1.0, 3, 5, 99]), torch.arange(4) < 3)[:3].tolist() == approx([-1, 0, 1])


@pytest.mark.parametrize("values", [[3.0], [0.0, 0.0], [0.1] * 7])
def test_standardize_keeps_single_or_equal_values(values):
    assert standardize(torch.tensor(values)).tolist() == approx(values)


def test_masked_mean():
    values = torch.tensor([1.0, 3, 50])
    assert masked_mean(values, values < 10) == 2
    assert masked_mean(values, values < 0) == 0
