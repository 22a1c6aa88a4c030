import pytest

from support import make_plan
from zoo.training.auto_settings import describe_workload, should_compile_acting, should_compile_prepare

LARGE_BATCHES = {"n_envs": 1024, "rollout_steps": 32, "batch_size": 4096, "epochs": 2, "hidden": [64, 64]}


@pytest.mark.parametrize(("steps", "expected"), [(100_000, "eager"), (1_000_000, "compiled")])
def test_auto_engine_compiles_large_batches_after_few_updates(steps, expected):
    assert make_plan("ppo", "CartPole-v1", steps=steps, **LARGE_BATCHES).settings.engine == expected


def test_large_rollouts_compile_acting_and_prepare():
    plan = make_plan("ppo", "CartPole-v1", **LARGE_BATCHES)
    workload = describe_workload(plan.algorithm, plan.settings)
    assert should_compile_acting(plan.settings) and should_compile_prepare(plan.settings, workload)
