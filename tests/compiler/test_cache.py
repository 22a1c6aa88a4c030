import threading

from zoo.compiler.cache import request_package


def test_request_waits_for_a_lock_that_a_background_build_holds(monkeypatch, tmp_path):
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path))
    may_finish = threading.Event()

    def build(path):
        may_finish.wait()
        path.write_bytes(b"package")

    first = request_package("digest", lambda: build)
    threading.Timer(0.1, may_finish.set).start()
    assert request_package("digest", lambda: build).result() == first.result() == b"package"
