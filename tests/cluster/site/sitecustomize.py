"""In Ferrule's child processes, `backend_options={"simulated": ...}` loads no model."""

import sys

if any(word.startswith("ferrule.") for word in sys.orig_argv[:4]):
    from ferrule.cluster import loading

    def load_worker(config, load_real=loading.load_worker):
        if "simulated" not in config.options.backend_options:
            return load_real(config)
        from tests.cluster.simulated import SimulatedRank

        return SimulatedRank(config, **config.options.backend_options["simulated"])

    loading.load_worker = load_worker
