"""Fixtures that point huggingface_hub at a fake server on loopback."""

import os
import threading

import pytest

from fake_hub_server import WRITE_TOKEN, FakeHubServer
from zoo.registry.plugins import get_registry


@pytest.fixture
def fresh_registry():
    """Unregister the plugins that a test imports."""
    yield
    get_registry.cache_clear()


@pytest.fixture(scope="session")
def hub_server(tmp_path_factory):
    """huggingface_hub reads HF_ENDPOINT once, at import, so no test may import it before this runs."""
    with FakeHubServer() as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf-home")))
        patch.setenv("HF_HUB_DISABLE_XET", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        from huggingface_hub import constants

        assert server.url == constants.ENDPOINT
        yield server
        server.shutdown()


@pytest.fixture
def hub(hub_server, tmp_path, monkeypatch):
    """An empty Hub, an empty cache and a token with write access."""
    hub_server.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf-cache"))
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    return hub_server
