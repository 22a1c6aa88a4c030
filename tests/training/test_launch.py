from contextlib import ExitStack, closing

import pytest

from toy_envs import Counter
from zoo.training.launch import resolve_plan
from zoo.training.run_config import RunConfig


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"gamma": 0.5}, ["build", "close"]), ({"seed": 9}, ["build", "close"] * 2), (None, ["build", "close"])],
)
def test_environment_that_gave_the_spaces_is_reused_or_closed_first(changes, expected):
    events = []

    class Recorded(Counter):
        def __init__(self):
            super().__init__()
            events.append("build")

        def close(self):
            events.append("close")

    with ExitStack() as resources:
        plan = resolve_plan(RunConfig.from_arguments("td3", Recorded, eval_every=0), resources)
        if changes:
            resources.enter_context(closing(plan.changed(**changes).make_envs()))
    assert events == expected
