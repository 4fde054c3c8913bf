import pytest


@pytest.fixture(autouse=True, scope="session")
def modules_cache(tmp_path_factory):
    """transformers copies trusted code there, in this process and in its children."""
    from transformers import dynamic_module_utils

    folder = str(tmp_path_factory.mktemp("modules"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", folder)
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", folder)
        yield
