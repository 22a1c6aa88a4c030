import json
import sys

import pytest

from zoo.parallel.ray_connection import connect_to_ray
from zoo.utils.errors import ZooError

INSPECT_LOCAL_CLUSTER = """
import json, os, signal, psutil, ray
from zoo.parallel import ray_connection

before = dict(os.environ), signal.getsignal(signal.SIGTERM)
with ray_connection.connect_to_ray("local") as ray:
    worker_home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
    listening = {entry.laddr.ip for entry in psutil.net_connections() if entry.status == "LISTEN"}
    services = [entry.environ() for entry in psutil.Process().children() if "dashboard.py" in " ".join(entry.cmdline())]
    has_config = [os.path.exists(entry["HOME"] + "/ray_bootstrap_config.yaml") for entry in services]
    settings = [ray_connection.PRIVATE_VARIABLES.items() <= entry.items() for entry in services]
assert before == (dict(os.environ), signal.getsignal(signal.SIGTERM))
print(json.dumps([worker_home, sorted(listening), has_config, settings, services[0]["HOME"]]))
"""


@pytest.mark.slow
def test_local_cluster_is_private_and_shuts_down(sandbox):
    worker_home, listening, has_config, settings, service_home = json.loads(
        sandbox.python(INSPECT_LOCAL_CLUSTER).stdout
    )
    assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert has_config == settings == [True]
    assert worker_home == str(sandbox.home) != service_home
    assert not sandbox.find_remaining_processes(timeout=2)


@pytest.mark.slow
@pytest.mark.parametrize(("address", "message"), [("127.0.0.1:6379", "No Ray cluster answers"), ("lcoal", "HOST:PORT")])
def test_invalid_address_fails_immediately(sandbox, address, message):
    source = f"from zoo.parallel.ray_connection import connect_to_ray\nwith connect_to_ray({address!r}): pass"
    assert message in sandbox.python(source, status=1).stderr.splitlines()[-1]


def test_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ZooError, match=r"pip install '\.\[ray\]'"), connect_to_ray("local"):
        pass
