"""Isolates every test from the user's store, settings and services."""

import pytest

import markprobe
from tests.support.payloads import INJECTION_PAYLOAD


@pytest.fixture(scope="session", autouse=True)
def isolate_session_environment(tmp_path_factory):
    """Isolate the environment for fixtures with a wider scope than one test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CONFIG", "PROBE", "ANALYSIS", "TOKEN", "TLS_CA", "TLS_CERT", "TLS_KEY", "MAX_AUDITS", "GRACE"):
            patch.delenv(f"MARKPROBE_{name}", raising=False)
        patch.setenv("MARKPROBE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def home_directory(tmp_path_factory, monkeypatch):
    """An empty MARKPROBE_HOME."""
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MARKPROBE_HOME", str(directory))
    return directory


@pytest.fixture
def embedded_client(home_directory):
    """A client whose services run in this process."""
    with markprobe.Client() as client:
        yield client


@pytest.fixture(scope="module")
def module_client(tmp_path_factory):
    """An embedded client whose store is shared by the tests of one module."""
    with markprobe.Client(home=tmp_path_factory.mktemp("home")) as client:
        yield client


@pytest.fixture(scope="module")
def watermarked_report(module_client):
    """An audit of a Gumbel watermark in the store of `module_client`, with `INJECTION_PAYLOAD` as a label."""
    # Imported lazily, because the simulator loads the lab's dependencies.
    from tests.support.simulation import SimulatedModel, build_synthetic_recording

    model = SimulatedModel(build_synthetic_recording(), "gumbel")
    return module_client.audit(model, seed=1, concurrency=1, verdict_only=True, labels={"note": INJECTION_PAYLOAD})
