"""In Ferrule's child processes, `backend_options={"simulated": ...}` loads no model.

With `{"deserter": RANK}` the model is real, and that rank stops in the middle of warm-up.
"""

import sys
import time

if any(word.startswith("ferrule.") for word in sys.orig_argv[:4]):
    from ferrule.cluster import loading

    def desert(*_):
        time.sleep(3600)

    def load_worker(config, load_real=loading.load_worker):
        if config.options.backend_options.pop("deserter", None) == config.options.placement.rank:
            from ferrule.worker.runner import Runner

            Runner.build_ahead = desert
        if "simulated" not in config.options.backend_options:
            return load_real(config)
        from tests.cluster.simulated import SimulatedRank

        return SimulatedRank(config, **config.options.backend_options["simulated"])

    loading.load_worker = load_worker
