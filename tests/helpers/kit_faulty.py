"""TD3 with one fault at a time, each of a kind that the conformance suite must detect."""

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from zoo.nn import DeterministicActor
from zoo.plugin import Algorithm, hookimpl
from zoo_td3 import Td3Settings
from zoo_td3.learner import Td3


class Correct(Td3):
    pass


class NeverUpdates(Td3):
    def update(self, batch):
        return {}


class NeverBootstraps(Td3):
    def update(self, batch):
        return super().update(batch._replace(discount=0 * batch.discount))


class Unseeded(Td3):
    def update(self, batch):
        return super().update(batch._replace(reward=batch.reward + np.random.default_rng().normal()))


class CountsInPython(Td3):
    count = 0

    def update(self, batch):
        self.count += 1
        return super().update(batch._replace(reward=batch.reward * self.count))


class ChangesWhenTraced(Td3):
    """Simulates a silent miscompilation."""

    def update(self, batch):
        return super().update(batch._replace(reward=batch.reward * (5 if get_proxy_mode() else 1)))


class Crashes(Td3):
    def update(self, batch):
        return batch.rewards


class _ActorWithUnregisteredTensor(DeterministicActor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.offset = 1e-3 * torch.randn(())

    def forward(self, obs):
        return super().forward({"obs": obs["obs"] + self.offset})


class UnregisteredTensor(Td3):
    @staticmethod
    def build_actor(task, settings):
        return _ActorWithUnregisteredTensor(task, settings.hidden, settings.activation, 0.1)


class _BranchingActor(DeterministicActor):
    def forward(self, obs):
        return super().forward(obs if obs["obs"].sum() > 0 else {"obs": obs["obs"].clone()})


class Branches(Td3):
    @staticmethod
    def build_actor(task, settings):
        return _BranchingActor(task, settings.hidden, settings.activation, 0.1)


@hookimpl
def register_algorithms(register):
    common = {"summary": "", "settings": Td3Settings, "actions": ("continuous",)}
    for learner in Td3.__subclasses__():
        if learner.__module__ == __name__:
            register(Algorithm(name=learner.__name__, learner=f"{__name__}:{learner.__name__}", **common))
    register(Algorithm(name="NotReproducible", learner=f"{__name__}:Correct", reproducible=False, **common))
