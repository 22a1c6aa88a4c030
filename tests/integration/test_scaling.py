from functools import partial

import pytest

import zoo
from toy_envs import Reach


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "reinforce"])
def test_continuous_control_is_invariant_to_observation_offset(algorithm):
    settings = {"steps": 10_000, "n_envs": 8, "rollout_steps": 16, "eval_every": 10_000, "final_episodes": 200}
    settings["initial_std"] = 0.3  # Under wide, clipped noise, the best mean is not the best action.
    baseline, shifted = (
        zoo.train(algorithm, env, progress=False, **settings).score.mean_return
        for env in (Reach, partial(Reach, scale=0.5, offset=1000))
    )
    # Ignoring the observation scores -0.4.
    assert baseline > -0.15 and shifted == pytest.approx(baseline, abs=0.03)
