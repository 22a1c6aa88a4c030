"""Networks are any nn.Module: here nn.Conv2d, nn.GRU, nn.LayerNorm and nn.BatchNorm1d."""

import numpy as np
import pytest

import zoo
from kit_plain_layers import ImageRecallEnv
from support import load_weights
from zoo.kit.conformance import check_algorithm
from zoo.storage.environment.restoring import import_user_modules

pytestmark = pytest.mark.usefixtures("rediscover")


@pytest.fixture(autouse=True)
def plugin(rediscover):
    import_user_modules(["kit_plain_layers"])


@pytest.mark.slow
def test_recurrent_plugin_learns_and_loads():
    run = zoo.train("plain", ImageRecallEnv, steps=3000, eval_episodes=30, progress=False)
    assert run.score.mean_return == 1

    agent, env = zoo.load(run.path), ImageRecallEnv()
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        agent.reset()
        for _ in range(3):
            obs, reward, *_ = env.step(agent.act(obs))
        assert reward == 1


def test_all_layers_train_and_batch_norm_counts_only_updates():
    initial = load_weights(zoo.train("plain", ImageRecallEnv, steps=16, eval_every=0, progress=False))
    trained = load_weights(zoo.train("plain", ImageRecallEnv, steps=5 * 16 * 3, eval_every=0, progress=False))
    assert [
        name for name in trained if name.startswith("actor.") and np.array_equal(initial[name], trained[name])
    ] == []
    assert trained["actor.encoder.network.4.num_batches_tracked"] == 5


@pytest.mark.parametrize(
    "checks",
    [["learns", "loads", "reproduces", "resumes"], pytest.param(["exports", "compiles"], marks=pytest.mark.slow)],
    ids=" ".join,
)
def test_plain_layers_conform(checks):
    results = list(check_algorithm("plain", checks))
    assert [(result.check, result.status) for result in results] == [(check, "passed") for check in checks], results
