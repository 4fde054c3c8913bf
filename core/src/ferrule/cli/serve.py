"""`ferrule serve`: the OpenAI-compatible server."""

import argparse
import logging
import os
from typing import Any

from ferrule import __version__
from ferrule.api.engine_args import DEFAULT_MODEL, AsyncEngineArgs
from ferrule.api.flags import add_option_flags, given_options
from ferrule.server.adapters import served_adapters
from ferrule.server.args import ServerArgs

from .config import add_config_flag
from .flags import add_engine_flags, given_engine_options
from .vllm_serve import add_vllm_server_flags, check_vllm_server_flags

logger = logging.getLogger(__name__)

_KEY_VARIABLES = ("FERRULE_API_KEY", "VLLM_API_KEY")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "serve",
        help="serve a model over the OpenAI API",
        description=f"Serve a model over the OpenAI API. The default model is {DEFAULT_MODEL}.",
        usage="%(prog)s [MODEL] [flags]",
    )
    parser.add_argument("model_name", nargs="?", metavar="MODEL", help="the same as --model")
    add_config_flag(parser)
    add_option_flags(parser, "server", ServerArgs, greedy_lists=True)
    add_engine_flags(parser, AsyncEngineArgs, greedy_lists=True)
    add_vllm_server_flags(parser)
    parser.set_defaults(run=_serve)


def _serve(args: argparse.Namespace) -> int:
    engine_args, server_args = checked_args(args)
    logger.info("Ferrule %s", __version__)
    from ferrule.server.main import serve  # no other command needs FastAPI

    return serve(engine_args, server_args)


def checked_args(args: argparse.Namespace) -> tuple[AsyncEngineArgs, ServerArgs]:
    """Raises for all that is wrong with a command line, as far as shows without the model."""
    check_vllm_server_flags(args)
    engine_options = given_engine_options(args)
    if args.model_name is not None:
        engine_options["model"] = args.model_name
    if "model" not in engine_options:
        _warn_of_a_swallowed_model(args)
    options = given_options(args, ServerArgs)
    if key := next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None):
        options.setdefault("api_key", [key])
    engine_args, server_args = AsyncEngineArgs(**engine_options), ServerArgs(**options)
    served_adapters(engine_args, server_args)
    return engine_args, server_args


def _warn_of_a_swallowed_model(args: argparse.Namespace) -> None:
    for flag in ("api-key", "served-model-name"):
        if len(getattr(args, flag.replace("-", "_"), ())) > 1:
            message = "Serving the default model: --%s takes all words after it, so put MODEL first"
            logger.warning(message, flag)
