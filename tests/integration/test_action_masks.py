import itertools

import numpy as np
import onnxruntime
import pytest

import zoo
from small_tasks import Doors
from support import run_to_completion, start_loop, train_tiny

ALGORITHMS = ["reinforce", "a2c", "ppo", "dqn"]
MASKS = np.int8([mask for mask in itertools.product([0, 1], repeat=4) if any(mask)])
ZERO_OBS = np.zeros((len(MASKS), 1), np.float32)


def are_allowed(actions):
    return MASKS[np.arange(len(MASKS)), actions - 1].all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_mask_applies_in_training_evaluation_and_acting(algorithm):
    run = train_tiny(algorithm, Doors, action_mask=True, eval_every=200, frame_stack=2)
    agent = zoo.load(run.path)
    assert are_allowed(agent.act(ZERO_OBS, action_mask=MASKS))
    assert all(are_allowed(agent.act(ZERO_OBS, deterministic=False, action_mask=MASKS)) for _ in range(30))
    assert np.array_equal(agent.distribution(ZERO_OBS, MASKS)["probabilities"] > 0, MASKS)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_mask_is_ignored_without_setting(algorithm):
    with pytest.raises(AssertionError, match="the action is masked"):
        train_tiny(algorithm, Doors)


def test_mask_overrides_held_warmup_action():
    with start_loop("dqn", Doors, action_mask=True, warmup_steps=200, warmup_hold=50) as loop:
        buffer = run_to_completion(loop).sampler.buffer
    masks, actions = buffer.frames["action_mask"][:200], buffer.records["action"][:200, 0]
    assert masks[np.arange(200), actions.astype(int)].all()


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["a2c", "ppo", "dqn"])
def test_export_selects_best_allowed_action(algorithm):
    run = train_tiny(algorithm, Doors, action_mask=True, steps=2000, gamma=0, learning_rate="0.01..0")
    session = onnxruntime.InferenceSession(zoo.export(run.path, "agent.onnx"))
    (actions,) = session.run(None, {"obs": ZERO_OBS, "action_mask": MASKS})
    assert actions.tolist() == (MASKS * [1, 2, 3, 4]).max(1).tolist()
