import subprocess
import sys

import pytest

pytest.importorskip("triton")


def test_tritons_key_is_made_ahead_by_a_thread_that_imports_none_of_it():
    """Another thread that imports the same package could be handed it half made."""
    program = (
        "import sys, triton, ferrule_cuda.backend\n"
        "before = set(sys.modules)\n"
        "ferrule_cuda.backend.start_hashing_triton().join()\n"
        "new = [name for name in set(sys.modules) - before if name.startswith('triton')]\n"
        "print(triton.runtime.cache.triton_key.cache_info().currsize, *new)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1"]
