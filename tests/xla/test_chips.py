"""Which chip a worker takes, with a mock in place of a TPU's runtime."""

import importlib
import os
import sys
from unittest import mock

import pytest

from ferrule.backend import Placement
from ferrule_xla import chips


@pytest.fixture
def bind():
    """Gives the chips that are visible afterwards."""

    def bind(**place):
        ranks.bind(Placement(**place))
        return os.environ["TPU_VISIBLE_CHIPS"]

    runtime = mock.MagicMock(IS_TPU=True)
    runtime.torch_xla.runtime.world_size.return_value = 2
    mocks = {"ferrule_xla.runtime": runtime, "ferrule_xla.tracer": mock.Mock()}
    with (
        mock.patch.dict(os.environ, TPU_CHIPS_PER_HOST_BOUNDS="2,1,1", TPU_VISIBLE_CHIPS=""),
        mock.patch.dict(sys.modules, mocks),
        mock.patch.dict(vars(sys.modules["ferrule_xla"])),
    ):
        sys.modules.pop("ferrule_xla.ranks", None)
        ranks = importlib.import_module("ferrule_xla.ranks")
        chips._given_chips.cache_clear()
        yield bind
    chips._given_chips.cache_clear()


@pytest.mark.parametrize("tensor_size", [1, 2])
@pytest.mark.parametrize(
    ("given", "index", "expected"), [("", 1, "1"), ("3", 0, "3"), ("6,2", 0, "6"), ("6, 2", 1, "2")]
)
def test_a_worker_takes_its_own_chip_of_the_given_ones(bind, tensor_size, given, index, expected):
    os.environ["TPU_VISIBLE_CHIPS"] = given
    assert bind(device_index=index, tensor_size=tensor_size) == expected
    assert bind(device_index=index) == expected  # as a draft model does


def test_a_worker_beyond_the_last_chip_is_refused(bind):
    os.environ["TPU_VISIBLE_CHIPS"] = "6,2"
    with pytest.raises(ValueError, match=r"chip number 3 and TPU_VISIBLE_CHIPS lists 2 \(6,2\)"):
        bind(device_index=2)
