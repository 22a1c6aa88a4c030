"""The optimisers and the entropy temperature that go with the mixins of `zoo.config.actor_critic`."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from zoo.config.actor_critic import TemperatureSettings
from zoo.learner.base import Scalars
from zoo.learner.optimizers import Adam


def make_policy_gradient_optimizers(actor: nn.Module, critic: Iterable[nn.Module], scalars: Scalars) -> list[Adam]:
    """Return `[actor_optimizer, critic_optimizer]`, each with its own learning rate and gradient clipping.

    Args:
        actor: The network that `learning_rate` applies to.
        critic: The networks that `critic_learning_rate` applies to.
        scalars: The `scalars` of a learner whose settings subclass `PolicyGradientSettings`.
    """
    groups = [([actor], scalars.learning_rate), (critic, scalars.critic_learning_rate)]
    return [Adam(modules, rate, eps=1e-5, max_grad_norm=scalars.max_grad_norm) for modules, rate in groups]


def make_log_temperature(settings: TemperatureSettings) -> nn.Parameter:
    """Return `log(settings.temperature)` as a scalar parameter, which is frozen unless `settings.learn_temperature`.

    Store it on the learner and pass it to the actor's `Adam`. Adam is elementwise, so it needs no separate optimiser.
    """
    return nn.Parameter(torch.tensor(math.log(settings.temperature)), settings.learn_temperature)


def add_temperature_loss(loss: Tensor, temperature: Tensor, entropy: Tensor, target_entropy: Tensor) -> Tensor:
    """Return `loss + temperature * (entropy - target_entropy)`, the dual objective of Haarnoja et al. 2018.

    Minimising it raises the temperature while the entropy is below its target, and lowers it otherwise.

    Args:
        loss: The actor's loss, a scalar.
        temperature: The parameter from `make_log_temperature`, or its exponential. The gradient has the same sign
            for both; with the logarithm, its magnitude is independent of the temperature.
        entropy: The policy's mean entropy, a scalar. It receives no gradient from this term.
        target_entropy: The entropy to hold, a scalar.
    """
    return torch.addcmul(loss, temperature, entropy.detach() - target_entropy)
