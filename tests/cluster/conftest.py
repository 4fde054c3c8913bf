import pytest

from tests.cluster.simulated import SITE, Simulation


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SITE)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    return Simulation(tmp_path)


@pytest.fixture
def server_env(simulation, pytestconfig):
    return {"PYTHONPATH": f"{SITE}:{pytestconfig.rootpath}"}
