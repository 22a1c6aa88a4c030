"""TQC: "Controlling Overestimation Bias with Truncated Mixture of Continuous Distributional Quantile Critics"."""

import torch
from torch import Tensor, nn

from zoo.nn import ActionValues, SquashedActor, Task
from zoo.plugin import Adam, Learner, Target, Transitions, ZooError
from zoo_tqc import TqcSettings


class Tqc(Learner[TqcSettings]):
    def __init__(self, task: Task, settings: TqcSettings) -> None:
        if settings.dropped >= settings.quantiles:
            raise ZooError(f"dropped is {settings.dropped}: it should be below quantiles, {settings.quantiles}.")
        super().__init__(task, settings)
        self.critics = ActionValues(task, settings.hidden, settings.activation, settings.critics, settings.quantiles)
        self.target_critics = Target(self.critics)
        self.log_temperature = nn.Parameter(self.scalars.initial_temperature.log())
        self.critic_optimizer = Adam(self.critics, self.scalars.learning_rate)
        self.actor_optimizer = Adam([self.actor, self.log_temperature], self.scalars.learning_rate)

    @staticmethod
    def build_actor(task: Task, settings: TqcSettings) -> SquashedActor:
        return SquashedActor(task, settings.hidden, settings.activation)

    def update(self, batch: Transitions) -> dict[str, Tensor]:
        temperature = self.log_temperature.detach().exp()
        critic_loss = quantile_huber_loss(self.critics(batch.obs, batch.action), self.targets(batch, temperature))
        self.critic_optimizer.minimize(critic_loss)
        self.target_critics.update(self.scalars.tau)

        # The actor sees every quantile: the targets have been truncated already.
        action, log_prob = self.actor(batch.obs).sample_with_log_prob()
        actor_loss = temperature * log_prob.mean() - self.critics(batch.obs, action).mean()
        # The temperature steers the entropy towards -1 for each entry of the action.
        temperature_loss = self.log_temperature * (self.task.continuous - log_prob.detach().mean())
        self.actor_optimizer.minimize(actor_loss + temperature_loss)
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "temperature": temperature}

    @torch.no_grad()
    def targets(self, batch: Transitions, temperature: Tensor) -> Tensor:
        """Samples of the soft return, `[batch, kept]`, from all but the highest of the critics' pooled quantiles."""
        action, log_prob = self.actor(batch.next_obs).sample_with_log_prob()
        pooled = self.target_critics.network(batch.next_obs, action).movedim(0, 1).flatten(1)
        kept = pooled.sort().values[:, : self.settings.critics * (self.settings.quantiles - self.settings.dropped)]
        soft_values: Tensor = kept - temperature * log_prob[:, None]
        return batch.reward[:, None] + batch.discount[:, None] * soft_values


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """The mean over each pair of a quantile, `[critics, batch, quantiles]`, and a target, `[batch, kept]`."""
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    estimate, target = torch.broadcast_tensors(quantiles[..., None], targets[:, None, :])
    huber = nn.functional.huber_loss(estimate, target, reduction="none")
    return (torch.where(target < estimate, 1 - levels, levels) * huber).mean()
