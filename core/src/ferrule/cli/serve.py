"""`ferrule serve`: the OpenAI-compatible server."""

import argparse
import logging
import os
from typing import Any

from ferrule.api.engine_args import DEFAULT_MODEL, AsyncEngineArgs
from ferrule.server.adapters import served_adapters
from ferrule.server.args import ServerArgs

from .config import add_config_flag
from .flags import add_engine_flags, add_option_flags, given_engine_options, given_options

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
    parser.set_defaults(run=_serve)


def _serve(args: argparse.Namespace) -> int:
    from ferrule.server.main import serve  # no other command needs FastAPI

    engine_options = given_engine_options(args)
    if args.model_name is not None:
        engine_options["model"] = args.model_name
    if "model" not in engine_options:
        _warn_of_a_swallowed_model(args)
    options = given_options(args, ServerArgs)
    if key := next(filter(None, map(os.environ.get, _KEY_VARIABLES)), None):
        options.setdefault("api_key", [key])
    engine_args, server_args = AsyncEngineArgs(**engine_options), ServerArgs(**options)
    served_adapters(engine_args, server_args)  # to refuse before the model loads
    return serve(engine_args, server_args)


def _warn_of_a_swallowed_model(args: argparse.Namespace) -> None:
    for flag in ("api-key", "served-model-name"):
        if len(getattr(args, flag.replace("-", "_"), ())) > 1:
            message = "Serving the default model: --%s takes all words after it, so put MODEL first"
            logger.warning(message, flag)
