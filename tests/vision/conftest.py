import pytest

from tests.vision import tiny
from tests.vision.hosts import Host


@pytest.fixture(scope="session")
def idefics3_folder(tmp_path_factory):
    return tiny.save_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def phi3v_folder(tmp_path_factory):
    return tiny.save_phi3v(tmp_path_factory.mktemp("Phi-3.5-vision"))


@pytest.fixture
def host():
    with Host() as host:
        yield host
