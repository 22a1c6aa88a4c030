"""Adam and target networks, in plain operators that can be traced."""

import copy
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from zoo.learner.flat_parameters import FlatParameters
from zoo.nn.returns import Scalar
from zoo.utils.errors import ZooError

MIN_NORMAL_FLOAT32 = torch.finfo(torch.float32).tiny


class Adam(nn.Module):
    """A traceable Adam optimiser, equivalent to `torch.optim.Adam`. Assign it to the learner, which saves its state.

    Pass values from the learner's `scalars`, so that they follow their schedules and need no recompilation.

    Args:
        trained: A module, or an iterable of modules and parameters. Frozen and duplicate parameters are skipped.
        learning_rate: The step size.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: The constant added to the denominator.
        weight_decay: The L2 penalty. `weight_decay * parameter` is added to the gradient, after clipping.
        max_grad_norm: The limit on the gradient's L2 norm over all parameters, as in `clip_grad_norm_`.
    """

    mean: Tensor
    square: Tensor
    count: Tensor

    def __init__(
        self,
        trained: nn.Module | Iterable[nn.Module | nn.Parameter],
        learning_rate: Scalar,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: Scalar | None = None,
        max_grad_norm: Scalar | None = None,
    ) -> None:
        super().__init__()
        items = [trained] if isinstance(trained, nn.Module) else trained
        parameters = [each for item in items for each in (item.parameters() if isinstance(item, nn.Module) else [item])]
        self.trained = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self.weights = FlatParameters(self.trained)
        self.learning_rate, self.betas, self.eps = learning_rate, betas, eps
        self.weight_decay, self.max_grad_norm = weight_decay, max_grad_norm
        self.register_buffer("mean", torch.zeros_like(self.weights.read()))
        self.register_buffer("square", torch.zeros_like(self.mean))
        # float32 stops counting at 2**24, long after the bias corrections have reached 1.
        self.register_buffer("count", self.mean.new_zeros(()))
        self._log_betas = torch.tensor([math.log(beta) if beta else -math.inf for beta in betas]).to(self.mean)

    def minimize(self, loss: Tensor) -> None:
        """Take one step on the scalar `loss`. Only this optimiser's parameters change, and no `grad` is set."""
        self.step(self.gradient(loss))

    @staticmethod
    def minimize_together(optimizers: Sequence[Adam], loss: Tensor) -> None:
        """Step several optimisers after one backward pass.

        Args:
            optimizers: Optimisers of disjoint parameters.
            loss: A scalar.
        """
        for optimizer, gradient in zip(optimizers, compute_gradients(optimizers, loss), strict=True):
            optimizer.step(gradient)

    def gradient(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        """Return the gradient for this optimiser's parameters, as the `[parameter_count]` vector that `step` takes.

        Args:
            loss: A scalar.
            retain_graph: Whether to keep the autograd graph for another backward pass.
        """
        return compute_gradients([self], loss, retain_graph)[0]

    def step(self, gradient: Tensor) -> None:
        """Take one step with `gradient`, `[parameter_count]`, after clipping and weight decay."""
        if self.max_grad_norm is not None:
            gradient = gradient * (self.max_grad_norm / (gradient.norm() + 1e-6)).clamp_max(1)
        if self.weight_decay is not None:
            gradient = gradient + self.weight_decay * self.weights.read()
        mean_bias, square_bias = (self.count.add_(1) * self._log_betas).expm1().neg().unbind()
        mean = self.mean.lerp_(gradient, 1 - self.betas[0])
        square = self.square.lerp_(gradient * gradient, 1 - self.betas[1])
        # MKL's square root is six times slower on exact zeros, which dead ReLUs leave.
        root = (square / square_bias).clamp_min_(MIN_NORMAL_FLOAT32).sqrt()
        self.weights.subtract(mean * (self.learning_rate / mean_bias) / (root + self.eps))


def compute_gradients(optimizers: Sequence[Adam], loss: Tensor, retain_graph: bool = False) -> list[Tensor]:
    trained = [parameter for optimizer in optimizers for parameter in optimizer.trained]
    remaining = iter(torch.autograd.grad(loss, trained, retain_graph=retain_graph, materialize_grads=True))
    return [torch.cat([next(remaining).reshape(-1) for _ in optimizer.trained]).detach() for optimizer in optimizers]


class Target[Network: nn.Module](nn.Module):
    """A target network. Its `network` is a copy of `online` that takes no gradients and stays in evaluation mode.

    Args:
        online: The network that `update` tracks.
    """

    def __init__(self, online: Network) -> None:
        super().__init__()
        self.network = copy.deepcopy(online).requires_grad_(False).eval()
        self._online = FlatParameters(list(online.parameters())) if any(True for _ in online.parameters()) else None
        self._weights = FlatParameters(list(self.network.parameters()))
        saved = online.state_dict()
        pairs = zip(self.network.buffers(), online.named_buffers(), strict=True)
        self._buffer_pairs = [(target, source) for target, (name, source) in pairs if name in saved]

    def update(self, tau: Scalar = 1.0) -> None:
        """Move the parameters towards the online network's, and copy its persistent buffers, such as BatchNorm's.

        Args:
            tau: The Polyak coefficient: `target += tau * (online - target)`. The default, 1, is a hard update.
        """
        if self._online:
            self._weights.read().lerp_(self._online.read(), tau)
        for target, source in self._buffer_pairs:
            target.copy_(source)


def check_optimizers(learner: nn.Module) -> None:
    """Reattach parameters whose `data` was rebound, and raise `ZooError` if a layer was replaced after its `Adam`."""
    optimizers = {name: module for name, module in learner.named_modules() if isinstance(module, Adam)}
    for module in learner.modules():
        for weights in vars(module).values():
            if isinstance(weights, FlatParameters):
                weights.reattach()
    owned, trained = set(learner.parameters()), {each for adam in optimizers.values() for each in adam.trained}
    untrained = [name for name, each in learner.named_parameters() if each.requires_grad and each not in trained]
    for name, adam in optimizers.items():
        if untrained and not owned.issuperset(adam.trained):
            raise ZooError(
                f"{type(learner).__name__}.{name} holds a parameter that has been replaced, so {untrained[0]} would "
                "never train. Build each Adam after the last change to its networks."
            )


def synchronize_targets(networks: nn.Module) -> None:
    """Copy each online network to its `Target`, among the submodules of `networks`."""
    for module in networks.modules():
        if isinstance(module, Target):
            module.update()
