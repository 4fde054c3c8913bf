import pytest

from ferrule.conformance import pytest_suite

pytestmark = pytest.mark.devices("static", "cpu")

test_conformance = pytest_suite()
