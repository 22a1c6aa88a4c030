import math

import pytest
import torch
from pytest import approx

from zoo.nn import Categorical, EpsilonGreedy, Gaussian, Hybrid, SquashedGaussian

LOG_TWO_PI = math.log(2 * math.pi)
SAMPLE_COUNT = 20_000


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_rows(*values, count=1):
    return torch.tensor([values], dtype=torch.float32).repeat(count, 1)


def compute_frequencies(indices, choices):
    return (indices.flatten().bincount(minlength=choices) / len(indices)).tolist()


def test_gaussian_log_prob_entropy_and_samples():
    gaussian = Gaussian(make_rows(1, 0), torch.tensor([2.0, 1]).log())
    assert gaussian.log_prob(make_rows(3, 0)).item() == approx(-0.5 - math.log(2) - LOG_TWO_PI)
    assert gaussian.entropy().tolist() == approx([1 + math.log(2) + LOG_TWO_PI])
    samples = Gaussian(make_rows(1, 0, count=SAMPLE_COUNT), gaussian.log_std).sample()
    assert samples.mean(0).tolist() + samples.std(0).tolist() == approx([1, 0, 2, 1], abs=0.04)


def test_squashed_log_prob_includes_tanh_jacobian():
    expected = -0.5 * math.atanh(0.5) ** 2 - 0.5 * LOG_TWO_PI - math.log(0.75)
    assert SquashedGaussian(make_rows(0), make_rows(0)).log_prob(make_rows(0.5)).item() == approx(expected)


def test_sample_with_log_prob_matches_log_prob():
    squashed = SquashedGaussian(make_rows(0.3, -0.2, count=50), make_rows(-1, -0.5))
    action, log_prob = squashed.sample_with_log_prob()
    assert log_prob.tolist() == approx(squashed.log_prob(action).tolist(), abs=1e-4)
    assert squashed.mode()[0].tolist() == approx([math.tanh(0.3), math.tanh(-0.2)])


@pytest.mark.parametrize("mean", [20.0, -20.0])
def test_saturated_mean_has_exact_log_prob_and_gradient(mean, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    unsquashed = make_rows(mean).requires_grad_()
    log_prob = SquashedGaussian(unsquashed, make_rows(0)).sample_with_log_prob()[1]
    # 1 - tanh(20)^2 is 4 e^-40.
    assert log_prob.item() == approx(-0.5 * LOG_TWO_PI + 40 - math.log(4))
    assert torch.autograd.grad(log_prob, unsquashed)[0].item() == approx(math.copysign(2, mean))
    assert SquashedGaussian(unsquashed, make_rows(0)).log_prob(make_rows(1)).isfinite()


def test_categorical_log_prob_entropy_and_samples():
    categorical = Categorical(make_rows(1, 1, 2, count=SAMPLE_COUNT).log(), [3])
    assert categorical.log_prob(torch.full((SAMPLE_COUNT, 1), 2))[0].item() == approx(math.log(0.5))
    assert categorical.entropy()[0].item() == approx(1.5 * math.log(2))
    assert compute_frequencies(categorical.sample(), 3) == approx([0.25, 0.25, 0.5], abs=0.01)


def test_categorical_with_unequal_choice_counts():
    categorical = Categorical(torch.zeros(SAMPLE_COUNT, 5), [2, 3])
    assert categorical.entropy()[0].item() == approx(math.log(6))
    assert categorical.log_prob(torch.tensor([[1, 2]]))[0].item() == approx(-math.log(6))
    assert categorical.sample().amax(0).tolist() == [1, 2]


def test_masked_choice_has_no_probability_entropy_or_gradient():
    logits = make_rows(0, 50, 0, count=1000).requires_grad_()
    categorical = Categorical(logits, [3], mask=make_rows(1, 0, 1))
    assert categorical.sample().unique().tolist() == [0, 2]
    assert categorical.mode()[0] == 0
    assert categorical.entropy()[0].item() == approx(math.log(2))
    assert torch.autograd.grad(categorical.entropy().sum(), logits)[0][0].tolist() == approx([0, 0, 0], abs=1e-6)


def test_deterministic_categorical_has_zero_entropy():
    assert Categorical(make_rows(0, 500), [2]).entropy().item() == 0


def test_epsilon_greedy_explores_among_allowed_choices():
    values = Categorical(make_rows(-7, 9, -5, -6, count=SAMPLE_COUNT), [4], mask=make_rows(1, 0, 1, 1))
    greedy, expected = EpsilonGreedy(values, torch.tensor(0.3)), [0.1, 0, 0.8, 0.1]
    assert greedy.mode().unique().tolist() == [2]
    assert compute_frequencies(greedy.sample(), 4) == approx(expected, abs=0.01)
    assert greedy.describe()["probabilities"][0, 0].tolist() == approx(expected)
    assert greedy.log_prob(torch.tensor([[2]]))[0].item() == approx(math.log(0.8))
    assert greedy.entropy()[0].item() == approx(-0.2 * math.log(0.1) - 0.8 * math.log(0.8))


def test_hybrid_sums_log_probs_and_entropies():
    hybrid = Hybrid(Gaussian(make_rows(0.5), make_rows(0)), Categorical(make_rows(1, 3).log(), [2]))
    assert hybrid.mode().tolist() == [[0.5, 1]]
    assert hybrid.log_prob(make_rows(0.5, 0)).item() == approx(-0.5 * LOG_TWO_PI + math.log(0.25))
    assert hybrid.entropy().item() == approx(0.5 + 0.5 * LOG_TWO_PI + math.log(4) - 0.75 * math.log(3))
