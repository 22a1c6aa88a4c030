"""Running statistics of observations and rewards, merged a batch at a time.

They are float64 NumPy arrays, or tensors on `device`. No method branches on a value, so none waits for a GPU.
"""

import numpy as np
import torch

from zoo.utils.arrays import AnyArray, expand_mask, get_namespace, make_zeros

# Variation below a few float32 roundings of a unit-sized value is taken for numerical noise.
NOISE_FLOOR = 4 * float(np.finfo(np.float32).eps)
# Noise has a mean of 0, or if it is one-sided, of less than this many stds.
MIN_SIGNAL_MEAN_RATIO = 2
MAX_ROUNDING_ERROR = 1e-13


class RunningMeanVariance:
    """A running mean and variance (Chan et al. 1979). Checkpoints store each attribute under its name."""

    def __init__(self, shape: tuple[int, ...], device: torch.device | None = None) -> None:
        self.count, self.mean, self.squares = (make_zeros(each, np.float64, device) for each in ((), shape, shape))

    def add(self, batch: AnyArray, mask: AnyArray | None = None) -> None:
        """Add the rows of `batch`, or only those where `mask`, shaped `[rows]`, is True."""
        xp = get_namespace(batch)
        if mask is None:
            count, mean = len(batch), batch.mean(0, dtype=xp.float64)
            squares, divisor = xp.square(batch - mean), self.count + count
        else:
            count, mask = mask.sum(), expand_mask(mask, batch)
            mean = (batch * mask).sum(0, dtype=xp.float64) / count.clip(min=1)
            squares, divisor = xp.square(batch - mean) * mask, (self.count + count).clip(min=1)
        shift = mean - self.mean
        self.squares += squares.sum(0) + xp.square(shift) * (self.count * count / divisor)
        self.mean += shift * (count / divisor)
        self.count += count

    def compute_std(self) -> AnyArray:
        return get_namespace(self.count).sqrt(self.squares / (self.count + (self.count == 0)))

    def compute_rms(self) -> AnyArray:
        return get_namespace(self.count).hypot(self.mean, self.compute_std())

    def compute_scale(self) -> AnyArray:
        """One over the std; 1 for what has never varied beyond float32's rounding."""
        std = self.compute_std()
        return 1 / get_namespace(std).where(std > 1e-7 * abs(self.mean) + 1e-12, std, 1.0)


class SparseMeanVariance(RunningMeanVariance):
    """Also counts how often each feature is at 0 and at each of its extremes, where a sparse feature is inactive."""

    def __init__(self, shape: tuple[int, ...], device: torch.device | None = None) -> None:
        super().__init__(shape, device)
        # The minimum and the negated maximum, stacked.
        self.extremes = make_zeros((2, *shape), np.float64, device) + float(np.finfo(np.float64).max)
        self.extreme_counts, self.zero_count = (make_zeros(each, np.float64, device) for each in ((2, *shape), shape))

    def count_inactive_values(self, batch: AnyArray, zero: AnyArray | float, mask: AnyArray | None = None) -> None:
        """`zero` is the value that a raw 0 has in `batch`. Rows outside `mask` must be copies of real observations."""
        xp = get_namespace(batch)
        previous_minimum, previous_maximum = self.extremes[0], -self.extremes[1]
        minimum, maximum = (
            xp.minimum(previous_minimum, xp.amin(batch, 0)),
            xp.maximum(previous_maximum, xp.amax(batch, 0)),
        )
        matches = [batch == value for value in (minimum, maximum, zero)]
        counts = [(each if mask is None else each & expand_mask(mask, batch)).sum(0) for each in matches]
        extremes = xp.stack([minimum, -maximum])
        self.extreme_counts[...] = self.extreme_counts * (extremes == self.extremes) + xp.stack(counts[:2])
        self.extremes[...] = extremes
        self.zero_count += counts[2]

    def compute_robust_scale(self, reference: AnyArray, zero: AnyArray | float) -> AnyArray:
        """One over the std, except that sparse features and numerical noise are not amplified.

        A feature that is mostly inactive is divided by its size when active, so a one-hot stays near 1.
        One that varies by less than `NOISE_FLOOR * reference` fades out in proportion, unless it shows
        that its units are small: by a mean well away from `zero`, or by resting at exact values.
        """
        xp = get_namespace(self.count)
        inactive_count = xp.maximum(self.zero_count, xp.amax(self.extreme_counts, 0))
        std = self.compute_std()
        magnitude = abs(self.mean - zero)
        reference = xp.where(magnitude > MIN_SIGNAL_MEAN_RATIO * std, xp.minimum(reference, magnitude), reference)
        is_discrete = (xp.amin(self.extreme_counts, 0) > self.count / 10) & (std > MAX_ROUNDING_ERROR)
        reference = xp.where(is_discrete, xp.minimum(reference, std), reference)
        has_varied = std > 1e-7 * abs(self.mean)
        std = std * xp.sqrt((inactive_count / (self.count - inactive_count).clip(min=1)).clip(min=1))
        std = xp.where(has_varied, std, 1.0)
        return (std / xp.maximum(std, NOISE_FLOOR * reference)) ** 2 / std.clip(min=1e-30)
