from tests.lora.conftest import _on_one_thread  # noqa: F401
