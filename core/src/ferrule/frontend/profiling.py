"""PyTorch's profiler around an engine that runs in this process."""

import logging
import time
from pathlib import Path
from typing import Any

from ferrule.api.engine_args import PROFILER_SWITCHES, EngineArgs
from ferrule.cluster.startup import has_worker_processes
from ferrule.text import checks

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(self, args: EngineArgs) -> None:
        self._config = args.profiler_config
        self._is_elsewhere = has_worker_processes(args) or args.data_parallel_size > 1
        self._running: tuple[Any, Path] | None = None

    def start(self, prefix: str | None) -> None:
        if not self._config:
            raise RuntimeError(
                "start_profile needs a folder for the trace; create the engine with "
                "profiler_config={'profiler': 'torch', 'torch_profiler_dir': ...}"
            )
        if self._is_elsewhere:
            raise RuntimeError(
                "start_profile sees only this process, and the model runs in others; profile it "
                "with one rank and one replica"
            )
        if self._running:
            raise RuntimeError("a profile is running already; call stop_profile first")
        from torch.profiler import profile

        config, name = self._config, checks.text("profile_prefix", prefix or "ferrule")
        suffix = ".gz" * config.get("torch_profiler_use_gzip", True)
        path = Path(config["torch_profiler_dir"]).expanduser().absolute()
        path /= f"{name}.{time.time_ns()}.pt.trace.json{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler = profile(
            **{ours: config[k] for k, ours in PROFILER_SWITCHES.items() if k in config}
        )
        profiler.start()
        self._running = profiler, path

    def stop(self) -> None:
        """Write the trace, if a profile is running."""
        if self._running:
            (profiler, path), self._running = self._running, None
            profiler.stop()
            profiler.export_chrome_trace(str(path))
            logger.info("The profile is in %s", path)
