"""Networks, distributions and return computations: the building blocks of a plugin."""

from zoo.nn.actors import LOG_STD_LIMITS, Actor, DeterministicActor, SquashedActor, StochasticActor
from zoo.nn.critics import ActionValues, StateValues
from zoo.nn.distributions import FORBIDDEN, Categorical, Distribution, EpsilonGreedy, Gaussian, Hybrid, SquashedGaussian
from zoo.nn.encoders import Encoder, Observation
from zoo.nn.images import ImageEncoder, compute_padding
from zoo.nn.mlp import Mlp
from zoo.nn.recurrent import Gru
from zoo.nn.returns import (
    compute_vtrace_correction,
    discounted_sums,
    generalized_advantages,
    masked_mean,
    n_step_returns,
    standardize,
)
from zoo.nn.task import Task

__all__ = [
    "FORBIDDEN",
    "LOG_STD_LIMITS",
    "ActionValues",
    "Actor",
    "Categorical",
    "DeterministicActor",
    "Distribution",
    "Encoder",
    "EpsilonGreedy",
    "Gaussian",
    "Gru",
    "Hybrid",
    "ImageEncoder",
    "Mlp",
    "Observation",
    "SquashedActor",
    "SquashedGaussian",
    "StateValues",
    "StochasticActor",
    "Task",
    "compute_padding",
    "compute_vtrace_correction",
    "discounted_sums",
    "generalized_advantages",
    "masked_mean",
    "n_step_returns",
    "standardize",
]
