"""Returns and advantages as pure functions. Time is the first axis."""

import torch
from torch import Tensor

Scalar = Tensor | float


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Return `x`, where `x[t] = terms[t] + discounts[t] * x[t + 1]` and `x` is 0 after the last step.

    Each pass doubles the number of steps summed, so T steps take log2(T) passes.

    Args:
        terms: The values to sum, `[time, ...]`.
        discounts: The discount after each step, `[time, ...]`; 0 ends a sum.
    """
    span = 1
    while span < len(terms):
        terms = torch.cat([torch.addcmul(terms[:-span], discounts[:-span], terms[span:]), terms[-span:]])
        discounts = torch.cat([discounts[:-span] * discounts[span:], discounts[-span:]])
        span *= 2
    return terms


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    ended: Tensor,
    gamma: Scalar,
    gae_lambda: Scalar,
) -> Tensor:
    """Return GAE advantages (Schulman et al. 2016). Adding `value` gives the lambda-return.

    The result and the first five arguments are shaped `[time, ...]`.

    Args:
        reward: Each step's reward.
        value: V of each step's observation.
        next_value: V of each step's next observation, which is the final observation at the end of an episode.
        terminated: True where the episode terminated, so that `next_value` is ignored.
        ended: True where the episode terminated or was truncated. A truncated episode bootstraps from `next_value`.
        gamma: The discount factor.
        gae_lambda: The trace decay: 0 gives one-step TD errors, and 1 gives Monte Carlo advantages.
    """
    errors = reward + gamma * next_value * ~terminated - value
    return discounted_sums(errors, gamma * gae_lambda * ~ended)


def n_step_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, ended: Tensor, gamma: Scalar, n: int | None = None
) -> Tensor:
    """Return the discounted sum of up to `n` rewards, plus the discounted value of the observation after them.

    A sum stops early at the end of an episode and at the last step. The result and the first four arguments are shaped
    `[time, ...]`.

    Args:
        reward: Each step's reward.
        next_value: V of each step's next observation, which is the final observation at the end of an episode.
        terminated: True where the episode terminated, so that `next_value` is ignored.
        ended: True where the episode terminated or was truncated. A truncated episode bootstraps from `next_value`.
        gamma: The discount factor.
        n: The maximum number of rewards in a sum. None is no limit, which gives Monte Carlo returns on complete
            episodes.
    """
    continues = torch.cat([~ended[:-1], torch.zeros_like(ended[-1:])])
    returns = one_step = reward + gamma * next_value * ~terminated
    if n is None or n >= len(reward):
        return discounted_sums(torch.where(continues, reward, one_step), gamma * continues)
    for _ in range(n - 1):
        returns = torch.where(continues, reward + gamma * returns.roll(-1, 0), one_step)
    return returns


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Return the scalar mean of `values` where `valid`, of the same shape, is True; 0 if it is all False."""
    return (values * valid).sum() / valid.sum().clamp_min(1)


def standardize(values: Tensor, valid: Tensor | None = None) -> Tensor:
    """Return `values` with zero mean and unit sample std. A single value, or equal values, are returned unchanged.

    Args:
        values: A tensor of any shape. The statistics are over all of its elements.
        valid: Booleans of the same shape, which select the elements for the statistics. By default, all of them.
    """
    valid = torch.ones_like(values) if valid is None else valid
    mean = masked_mean(values, valid)
    std = (((values - mean).square() * valid).sum() / (valid.sum() - 1).clamp_min(1)).sqrt()
    return torch.where(std > 1e-6 * mean.abs(), (values - mean) / (std + 1e-8), values)


def compute_vtrace_correction(errors: Tensor, ratio: Tensor, decay: Scalar, rho_cap: Scalar, c_cap: Scalar) -> Tensor:
    """Return the V-trace correction (Espeholt et al. 2018) to add to the one-step target of step 0, shaped `[...]`.

    It is the sum over t of `decay^t * c_1 ... c_(t-1) * rho_t * errors_t`. Step 0's action is given, so it has no
    ratio.

    Args:
        errors: The TD errors of steps 1 to n - 1, `[n - 1, ...]`.
        ratio: The importance ratios pi / mu of those steps, `[n - 1, ...]`.
        decay: `gamma * lambda`.
        rho_cap: The upper limit on `rho`, the ratio that weights a step's own error.
        c_cap: The upper limit on `c`, the ratio that weights later errors.
    """
    total = torch.zeros_like(errors[0])
    for error, weight in zip(errors.unbind()[::-1], ratio.unbind()[::-1], strict=True):
        total = decay * (weight.clamp_max(rho_cap) * error + weight.clamp_max(c_cap) * total)
    return total
