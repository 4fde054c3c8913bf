import pytest

from tests.kit import feature_table


def test_the_docs_say_what_the_backends_declare():
    pytest.importorskip("triton")
    (written,) = feature_table.TABLE.findall(feature_table.PAGE.read_text())
    assert written == feature_table.table(), "run `python -m tests.kit.feature_table`"
