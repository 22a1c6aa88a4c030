"""Scaling rewards for learning, so that their units don't matter."""

import math

import numpy as np
import torch
from torch import Tensor

from zoo.data.moments import RunningMeanVariance
from zoo.utils.arrays import AnyArray, get_namespace, make_zeros, to_numpy

NORMALIZED_REWARD_LIMIT = 10.0
# Keeps the typical normalised reward well inside that limit where returns vary little about a large mean.
MAX_NORMALIZED_RMS = 3.0
# Statistics inherited from another run are dropped where the first rewards are smaller by this factor.
MAX_INHERITED_RATIO = 300


class RewardStatistics:
    """Computes the factor on rewards from those seen so far.

    With `normalize`, it is one over the std of the discounted return. Rewards then stay within a limit: by a smaller
    factor with `is_automatic` (`reward_scale=auto`), and otherwise by clipping. With `is_automatic` alone, it is one
    over the root mean square of the non-zero rewards, so a sparse reward becomes 1.
    """

    def __init__(
        self, n_envs: int, gamma: float, normalize: bool, is_automatic: bool, device: torch.device | None = None
    ) -> None:
        self.gamma, self.normalize = gamma, normalize
        self.returns, self.first_magnitude, self.max_magnitude = (
            make_zeros(shape, np.float64, device) for shape in ((n_envs,), (), ())
        )
        self.moments = {
            name: RunningMeanVariance((), device)
            for name, is_used in {"return": normalize, "reward": is_automatic}.items()
            if is_used
        }

    def add(self, rewards: AnyArray, ended: AnyArray, valid: AnyArray | None = None) -> None:
        """All are shaped `[time, n_envs]`. The reward is 0 where `valid` is False."""
        xp, mask = get_namespace(rewards), None if valid is None else valid.ravel()
        if "reward" in self.moments:
            self.moments["reward"].add(rewards.ravel(), mask if self.normalize else rewards.ravel() != 0)
            self.max_magnitude[...] = xp.maximum(self.max_magnitude, abs(rewards).max())
        if self.normalize:
            returns, continues = (xp.asarray(each, dtype=xp.float64, copy=True) for each in (rewards, ~ended))
            for row, discounts in zip(returns, self.gamma * continues, strict=True):
                row += self.returns
                xp.multiply(row, discounts, out=self.returns)
            self.moments["return"].add(returns.ravel(), mask)

    def check_units(self, rewards: AnyArray) -> None:
        """Take a run's first `rewards`. Reset inherited statistics if these are far smaller than that run's were.

        Larger rewards need no reset, since they soon dominate the statistics.
        """
        if 0 < np.abs(to_numpy(rewards)).max() * MAX_INHERITED_RATIO < float(self.first_magnitude):
            for array in (
                self.first_magnitude,
                self.max_magnitude,
                *(x for each in self.moments.values() for x in vars(each).values()),
            ):
                array[...] = 0
        self.record_first_magnitude(rewards)

    def record_first_magnitude(self, rewards: AnyArray) -> None:
        """Keep the median size of the first non-zero rewards, for a later run's `check_units`."""
        if isinstance(rewards, Tensor):
            median = torch.where(rewards != 0, rewards.abs(), math.nan).ravel().nanmedian(0).values.nan_to_num()
            self.first_magnitude += median * (self.first_magnitude == 0)
        elif not self.first_magnitude and rewards.any():
            self.first_magnitude[...] = np.median(np.abs(rewards[rewards != 0]))

    def compute_factor(self) -> AnyArray:
        xp = get_namespace(self.returns)
        rms = self.moments["reward"].compute_rms() if "reward" in self.moments else 0 * self.first_magnitude
        if not self.normalize:
            return 1 / xp.where(rms > 0, rms, 1.0)
        min_divisor = xp.maximum(rms / MAX_NORMALIZED_RMS, self.max_magnitude / NORMALIZED_REWARD_LIMIT)
        divisor = xp.maximum(self.moments["return"].compute_std(), min_divisor)
        return xp.where(rms > 0, 1 / (divisor + (rms == 0)), self.moments["return"].compute_scale())

    def is_outlier(self, magnitude: float) -> bool:
        """Whether a reward of this absolute value would exceed the limit under the present `auto` factor."""
        return magnitude > 0 and "reward" in self.moments and magnitude > NORMALIZED_REWARD_LIMIT * self._get_rms()

    def apply_factor(self, rewards: Tensor, factor: Tensor) -> Tensor:
        if self.normalize and "reward" not in self.moments:
            return torch.clamp(rewards * factor, -NORMALIZED_REWARD_LIMIT, NORMALIZED_REWARD_LIMIT)
        return rewards * factor if self.moments else rewards

    def _get_rms(self) -> float:
        """`compute_rms` in Python floats, which cost a tenth as much for each step."""
        moments = self.moments.get("reward")
        if not (moments and (count := float(moments.count))):
            return 0.0
        return math.hypot(moments.mean, math.sqrt(float(moments.squares) / count))
