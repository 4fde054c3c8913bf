import os
from importlib.metadata import entry_points

os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}

if "jax" not in entry_points(group="ferrule.backends").names:  # `nox -s jax` installs it
    collect_ignore_glob = ["test_*.py"]
