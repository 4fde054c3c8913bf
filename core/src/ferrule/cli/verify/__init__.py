"""`ferrule verify`: why does this model answer differently in transformers?"""

import argparse
import logging
from typing import Any

from ferrule.api.engine_args import EngineArgs, model_source
from ferrule.text import checks
from ferrule.text.files import read_text

from ..flags import add_engine_flags, given_engine_options

logger = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    summary = "compare a model's answers with transformers', and say why they differ"
    parser = commands.add_parser("verify", help=summary, description=summary)
    parser.add_argument("verified", nargs="?", metavar="MODEL", help="a folder or a hub name")
    for flag, metavar, help in (
        ("--prompt", "TEXT", "a text to continue, in place of the built-in prompts"),
        ("--prompt-file", "FILE", "a file that holds one such text"),
        ("--chat", "TEXT", "a user's message, for the chat template"),
        ("--image", "FILE", "an image to ask about, for a model that sees"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help)
    parser.add_argument(
        "--max-tokens", type=int, default=24, metavar="N", help="tokens to generate for each prompt"
    )
    parser.add_argument(
        "--reference", metavar="MODEL", help="what transformers loads, if not the same model"
    )
    add_engine_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from .answers import ask_ferrule
    from .prompts import Prompt, about_image

    engine_args = _engine_args(args)
    max_tokens = checks.integer("--max-tokens", args.max_tokens, 1)
    texts = [*args.prompt, *(read_text(path, "the prompt file") for path in args.prompt_file)]
    prompts = [Prompt(text) for text in texts] + [Prompt(text, is_chat=True) for text in args.chat]
    prompts += [about_image(path, engine_args.max_image_pixels) for path in args.image]
    ours = ask_ferrule(engine_args, prompts, max_tokens)

    from .comparison import compare  # imports transformers
    from .reference import Reference
    from .report import format_report

    logger.info("Running the same tokens through transformers")
    comparison = compare(ours, Reference(engine_args, args.reference))
    print(format_report(engine_args.model, ours, comparison))
    return 1 if comparison.mismatches else 0


def _engine_args(args: argparse.Namespace) -> EngineArgs:
    from ferrule.frontend.startup import pin_revisions

    options = given_engine_options(args)
    names = [name for name in (args.verified, options.get("model")) if name is not None]
    if len(names) != 1:
        raise ValueError("name one model: `ferrule verify MODEL`")
    options |= {"model": names[0], "max_logprobs": -1}
    given = EngineArgs(**options)
    if given.load_format == "dummy" or given.skip_tokenizer_init:
        flag = "--skip-tokenizer-init" if given.skip_tokenizer_init else "--load-format dummy"
        raise ValueError(f"verify needs the model's weights and tokenizer; leave out {flag}")
    if args.reference is None and model_source(given).gguf:
        raise ValueError(
            f"{given.model!r} is in GGUF; name the model that it was made from with --reference"
        )
    pinned = pin_revisions(given)  # so that both sides load one commit
    if pinned.runner == "pooling":
        raise ValueError(f"{given.model!r} is a pooling model, and verify takes only generators")
    return pinned
