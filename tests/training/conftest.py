import pytest

from tests.support.tiny_models import save_quick_llama
from tests.training.policies import Policy


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    return Policy(save_quick_llama(tmp_path_factory.mktemp("old")))


@pytest.fixture(scope="session")
def new(old, tmp_path_factory):
    return old.trained(tmp_path_factory.mktemp("new") / "model")


@pytest.fixture(scope="session")
def expected(old, new):
    return {policy: policy.answers(device="cpu") for policy in (old, new)}
