import math

import pytest
import torch

from support import run_to_completion, start_loop
from zoo.learner.metrics import DeviceMetrics, HostMetrics
from zoo.utils.errors import DivergedError

CPU = torch.device("cpu")


@pytest.fixture(params=[HostMetrics, lambda: DeviceMetrics(CPU)], ids=["host", "device"])
def metrics(request):
    return request.param()


def test_each_name_keeps_its_latest_value(metrics):
    metrics.load({"restored": 0.5})
    metrics.record({"a": torch.tensor(1.0), "b": torch.tensor([2])})
    metrics.record({"b": torch.tensor(3.0, requires_grad=True)})
    metrics.record({})
    assert metrics.read() == {"restored": 0.5, "a": 1, "b": 3}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_earlier_non_finite_value_raises(metrics, value):
    with pytest.raises(DivergedError, match=f"the update's loss is {value}"):
        for each in (1.0, value, 2.0):
            metrics.record({"entropy": torch.tensor(1.0), "loss": torch.tensor(each)})
        metrics.read()


def test_recording_on_device_reads_no_value():
    """A meta tensor holds no data, so any read raises."""
    DeviceMetrics(torch.device("meta")).record({"loss": torch.zeros((), device="meta")})


def test_device_metrics_equal_host_metrics_in_training(monkeypatch):
    def train():
        with start_loop("td3", "Pendulum-v1", steps=61) as loop:
            return run_to_completion(loop).metrics()

    expected = train()
    monkeypatch.setattr("zoo.training.engine.is_on_host", lambda learner: False)
    assert train() == expected and "actor_loss" in expected
