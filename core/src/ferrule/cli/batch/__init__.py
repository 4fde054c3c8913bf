"""`ferrule run-batch`: a file of requests in OpenAI's batch format, and a file of replies."""

import argparse
import re
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from ferrule.api.engine_args import AsyncEngineArgs
from ferrule.api.flags import add_option_flags, given_options
from ferrule.server.args import ServerArgs

from ..config import add_config_flag
from ..flags import add_engine_flags, given_engine_options

# The server's options that mean something without HTTP.
_REQUEST_OPTIONS = (
    *("chat_template_content_format", "default_chat_template_kwargs", "response_role"),
    *("trust_request_chat_template", "return_tokens_as_token_ids", "enable_prompt_tokens_details"),
    *("max_body_bytes", "max_json_depth", "max_json_values", "max_n"),
    *("max_stop_strings", "max_bad_words", "max_stop_length"),
    *("max_request_bytes", "max_queued_bytes"),
    *("enable_auto_tool_choice", "tool_call_parser", "lora_modules"),
    "allow_embedding_token_ids",
)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "run-batch",
        help="answer a file of requests",
        description="Answer a file of requests in OpenAI's batch format. If the output exists, "
        "the run resumes it.",
        usage="%(prog)s -i FILE -o FILE [flags]",
    )
    add = parser.add_argument
    add("--input-file", "-i", type=_path, required=True, metavar="FILE", help="a request a line")
    add("--output-file", "-o", type=_path, required=True, metavar="FILE", help="a reply a line")
    add("--overwrite", action="store_true", help="discard what the output holds, and start again")
    add_config_flag(parser)
    others = {field.name for field in fields(ServerArgs)} - set(_REQUEST_OPTIONS)
    add_option_flags(parser, "requests", ServerArgs, omit=others, greedy_lists=True)
    add_engine_flags(parser, AsyncEngineArgs, greedy_lists=True)
    parser.set_defaults(run=_run)


def _path(word: str) -> Path:
    if word == "-" or re.match(r"\w+://", word):
        raise argparse.ArgumentTypeError("it must be a file's path, not a URL or -")
    return Path(word).expanduser()


def _run(args: argparse.Namespace) -> int:
    from .runner import run_batch

    engine_args = AsyncEngineArgs(**given_engine_options(args))
    # The runner bounds the queue itself, and has nobody to tell to try again later. No line can
    # know the id of another's response, so none is stored.
    options = ServerArgs(
        **given_options(args, ServerArgs), max_queued_requests=sys.maxsize, max_stored_bytes=0
    )
    source, target = args.input_file, args.output_file
    return run_batch(source, target, engine_args, options, overwrite=args.overwrite)
