import pytest
import torch

from zoo.utils import torch_state

ELEMENT_COUNT = 2**18  # Enough for torch to split the work between threads.


def count_denormal_products():
    return (torch.full((ELEMENT_COUNT,), 1e-30) * 1e-10).view(torch.int32).count_nonzero().item()


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def ieee_convolutions():
    convolutions = torch.backends.cudnn.conv
    precision, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    yield
    convolutions.fp32_precision = precision


def test_borrowed_process_flushes_denormals_on_all_threads_within_block(two_threads):
    assert count_denormal_products() == ELEMENT_COUNT
    with torch_state.borrowed_process(0, threads=2):
        assert count_denormal_products() == 0
    assert count_denormal_products() == ELEMENT_COUNT


def test_preserve_accelerator_rng_restores_cudnn_flags(ieee_convolutions, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(torch.cpu, "get_rng_state", lambda device: None, raising=False)
    monkeypatch.setattr(torch.cpu, "set_rng_state", lambda state, device: None, raising=False)
    with torch_state.preserve_accelerator_rng(0, torch.device("cpu")):
        assert (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision) == (False, True, "ieee")
    assert (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision) == (False, False, "ieee")
