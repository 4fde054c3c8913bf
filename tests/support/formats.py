"""The weight formats, as pytest's parameters."""

import pytest

from ferrule.backend import WEIGHT_FORMATS

# These differ from another only in their group's size or their table.
_VARIANTS = ("int4_g32", "int8_g128", "fp8_g32", "table_iq2", "table_iq3_s", "table_iq3_xxs")

FORMATS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in _VARIANTS)) for name in WEIGHT_FORMATS
]
