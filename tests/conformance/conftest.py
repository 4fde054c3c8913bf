import re

import pytest

# By default the static backend takes each model in one dtype. It has no eager mode and lowers
# nothing, and test_planted_faults.py runs its decoders. Tracing makes its long checks longer.
SLOW_ON_STATIC = re.compile(
    r"\[static-(model/(?!llama/bfloat16|qwen2/float16|gpt_neox/float32)|eager|lower"
    r"|attention/.*/float16|sampler/(large|distribution)|lora/gpt_neox|lifecycle)"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "conformance/test_backends.py" in item.nodeid and SLOW_ON_STATIC.search(item.name):
            item.add_marker(pytest.mark.slow)
