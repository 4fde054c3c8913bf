"""vLLM's module path for the parser that scripts pass to `EngineArgs.add_cli_args`."""

from ferrule.api.flags import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
