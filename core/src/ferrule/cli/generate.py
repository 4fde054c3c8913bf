"""`ferrule generate` and `ferrule chat`: text goes to stdout as it comes, all else to stderr."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ferrule.api.engine_args import DEFAULT_MODEL, EngineArgs
from ferrule.api.flags import add_option_flags, given_options
from ferrule.api.llm_engine import LLMEngine
from ferrule.api.sampling_params import RequestOutputKind, SamplingParams
from ferrule.text import checks
from ferrule.text.chat import Message

from .conversation import MAX_TOKENS, ContextFull, Conversation, Model, Reply
from .flags import add_engine_flags, given_engine_options

logger = logging.getLogger(__name__)

_NOT_FOR_TERMINALS = (
    *("n", "seed", "logprobs", "prompt_logprobs"),  # `--seed` is the engine's
    *("detokenize", "output_kind", "structured_outputs", "routed_experts_prompt_start"),
)


def add_commands(commands: Any) -> None:
    generate = _add_command(commands, "generate", "answer one prompt")
    generate.add_argument("prompt", nargs="?", help="the prompt; without one, standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text, with no template")
    generate.set_defaults(run=_generate)
    chat = _add_command(commands, "chat", "hold a conversation")
    chat.add_argument("--url", help="talk to this server, such as http://127.0.0.1:8000")
    chat.add_argument("--api-key", metavar="KEY", help="for --url (default: $FERRULE_API_KEY)")
    chat.add_argument(
        "--model-name", dest="model", default=argparse.SUPPRESS, help=argparse.SUPPRESS
    )
    chat.set_defaults(run=_chat)


def _add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    description = f"{summary.capitalize()}. The default model is {DEFAULT_MODEL}."
    usage = f"%(prog)s [flags]{' [prompt]' if name == 'generate' else ''}"
    parser = commands.add_parser(name, help=summary, description=description, usage=usage)
    parser.add_argument("--system", "--system-prompt", metavar="TEXT", help="a system message")
    title, defaults = "sampling (the model's own defaults come first)", {"max_tokens": MAX_TOKENS}
    add_option_flags(parser, title, SamplingParams, omit=_NOT_FOR_TERMINALS, defaults=defaults)
    add_engine_flags(parser)
    return parser


def _generate(args: argparse.Namespace) -> int:
    if args.prompt is None and sys.stdin.isatty():
        raise ValueError('there is no prompt; try: ferrule generate "Why is the sky blue?"')
    text = checks.text("the prompt", sys.stdin.read() if args.prompt is None else args.prompt)
    if args.raw and args.system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out; drop one")
    with _start(args) as engine:
        Conversation(_LocalModel(engine, args, is_raw=args.raw), args.system).answer(text)
    return 0


def _chat(args: argparse.Namespace) -> int:
    if args.url is not None:
        _hold(Conversation(_connect(args), args.system))
    elif args.api_key:
        raise ValueError("--api-key is for a server; pass its --url too")
    else:
        with _start(args) as engine:
            _hold(Conversation(_LocalModel(engine, args, is_raw=False), args.system))
    return 0


def _hold(conversation: Conversation) -> None:
    if not sys.stdin.isatty():
        for line in filter(None, map(str.strip, sys.stdin)):
            conversation.answer(line)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and history)
    print("Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            _take_turn(conversation, input("> ").strip())
    print(file=sys.stderr)


def _take_turn(conversation: Conversation, line: str) -> None:
    try:
        if line == "/clear":
            conversation.clear()
        elif line:
            conversation.answer(line)
    except KeyboardInterrupt:
        logger.info("Stopped; that exchange is forgotten")
    except ValueError as error:
        logger.error("%s", error)


def _start(args: argparse.Namespace) -> LLMEngine:
    _prepare(args)
    return LLMEngine(EngineArgs(**given_engine_options(args)))


def _connect(args: argparse.Namespace) -> Model:
    from .served_model import ServedModel

    _prepare(args)
    given = given_engine_options(args)
    if name := next((name for name in given if name not in ("model", "seed")), None):
        raise ValueError(
            f"--{name.replace('_', '-')} sets up an engine, and with --url the server has its own; "
            "give it to `ferrule serve`"
        )
    key, model = args.api_key or os.environ.get("FERRULE_API_KEY"), given.pop("model", None)
    return ServedModel(args.url, key, model, _sampling_options(args) | given)


def _prepare(args: argparse.Namespace) -> None:
    _params(_sampling_options(args))  # refused before the load
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character


def _params(options: dict[str, Any]) -> SamplingParams:
    defaults: dict[str, Any] = {"max_tokens": None, "output_kind": RequestOutputKind.DELTA}
    return SamplingParams(**defaults | options)


def _sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    given = given_options(args, SamplingParams)
    return {name: value for name, value in given.items() if name not in _NOT_FOR_TERMINALS}


class _LocalModel:
    def __init__(self, engine: LLMEngine, args: argparse.Namespace, *, is_raw: bool) -> None:
        self._engine, self._inputs = engine, engine._inputs
        self._inputs.require_generator()
        self.max_model_len: int | None = engine.max_model_len
        self._options = self._inputs.defaults.sampling | _sampling_options(args)
        has_template = bool(self._inputs.chat_template or engine.get_tokenizer().chat_template)
        self._is_raw = is_raw or not (has_template or args.system is not None)
        if self._is_raw and not is_raw:
            logger.warning("This model has no chat template, so it continues the text as it is")

    def stream(self, messages: Sequence[Message]) -> Reply:
        engine = self._engine
        prompt: Any = messages[-1]["content"] if self._is_raw else self._inputs.chat(messages)
        try:
            engine.add_request("answer", prompt, _params(self._options))
        except ValueError as error:
            is_long = not self._is_raw and len(prompt["prompt_token_ids"]) >= engine.max_model_len
            raise ContextFull(str(error)) if is_long else error from None
        # With no limit of the user's, the engine gives what fits, and the loop below ends it.
        limit = self._options.get("max_tokens", max(MAX_TOKENS, self._options.get("min_tokens", 0)))
        text, num_prompt_tokens, num_tokens, reason = "", 0, 0, None
        try:
            while not reason and num_tokens < limit:
                for output in engine.step():
                    (sample,), num_prompt_tokens = output.outputs, len(output.prompt_token_ids)
                    print(sample.text, end="", flush=True)
                    text, reason = text + sample.text, sample.finish_reason
                    num_tokens += len(sample.token_ids)
        finally:
            engine.abort_request("answer")
            print(flush=True)
        if reason == "error":
            raise RuntimeError("the model could not go on; the line above has the likely causes")
        return Reply(text, num_prompt_tokens, num_tokens, reason == "stop")
