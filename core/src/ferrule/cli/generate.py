"""`ferrule generate` and `ferrule chat`: text goes to stdout as it comes, all else to stderr."""

import argparse
import io
import logging
import sys
import time
from contextlib import suppress
from typing import Any

from ferrule.api.engine_args import DEFAULT_MODEL, EngineArgs
from ferrule.api.flags import add_option_flags, given_options
from ferrule.api.llm_engine import LLMEngine
from ferrule.api.sampling_params import RequestOutputKind, SamplingParams
from ferrule.text import checks
from ferrule.text.chat import Message
from ferrule.text.prompts import PromptType

from .flags import add_engine_flags, given_engine_options

logger = logging.getLogger(__name__)

_MAX_TOKENS = 1024  # unless the model or the user says otherwise: a base model may never stop
_NOT_FOR_TERMINALS = (
    *("n", "seed", "logprobs", "prompt_logprobs"),  # `--seed` is the engine's
    *("detokenize", "output_kind", "structured_outputs"),
)


def add_commands(commands: Any) -> None:
    generate = _add_command(commands, "generate", "answer one prompt")
    generate.add_argument("prompt", nargs="?", help="the prompt; without one, standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text, with no template")
    generate.set_defaults(run=_generate)
    _add_command(commands, "chat", "hold a conversation").set_defaults(run=_chat)


def _add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    description = f"{summary.capitalize()}. The default model is {DEFAULT_MODEL}."
    usage = f"%(prog)s [flags]{' [prompt]' if name == 'generate' else ''}"
    parser = commands.add_parser(name, help=summary, description=description, usage=usage)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    title, defaults = "sampling (the model's own defaults come first)", {"max_tokens": _MAX_TOKENS}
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
        _Conversation(engine, args, is_raw=args.raw).answer(text)
    return 0


def _chat(args: argparse.Namespace) -> int:
    is_interactive = sys.stdin.isatty()
    with _start(args) as engine:
        conversation = _Conversation(engine, args, is_raw=False)
        if not is_interactive:
            for line in filter(None, map(str.strip, sys.stdin)):
                conversation.answer(line)
            return 0
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        print("Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D leaves.", file=sys.stderr)
        with suppress(EOFError):
            while True:
                _take_turn(conversation, input("> ").strip())
        print(file=sys.stderr)
    return 0


def _take_turn(conversation: "_Conversation", line: str) -> None:
    try:
        if line == "/clear":
            conversation.clear()
        elif line:
            conversation.answer(line)
    except KeyboardInterrupt:
        logger.info("Stopped; that exchange is forgotten")
    except ValueError as error:
        logger.error("%s (/clear forgets the chat)", error)


def _start(args: argparse.Namespace) -> LLMEngine:
    _params(_sampling_options(args))  # refused before the load
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack a character
    return LLMEngine(EngineArgs(**given_engine_options(args)))


def _params(options: dict[str, Any]) -> SamplingParams:
    defaults: dict[str, Any] = {"max_tokens": None, "output_kind": RequestOutputKind.DELTA}
    return SamplingParams(**defaults | options)


def _sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    given = given_options(args, SamplingParams)
    return {name: value for name, value in given.items() if name not in _NOT_FOR_TERMINALS}


class _Conversation:
    def __init__(self, engine: LLMEngine, args: argparse.Namespace, *, is_raw: bool) -> None:
        self._engine, self._inputs = engine, engine._inputs
        self._options = self._inputs.defaults.sampling | _sampling_options(args)
        self._system = [] if args.system is None else [{"role": "system", "content": args.system}]
        self._messages: list[Message] = []
        has_template = bool(self._inputs.chat_template or engine.get_tokenizer().chat_template)
        self._is_raw = is_raw or not (has_template or self._system)
        if self._is_raw and not is_raw:
            logger.warning("This model has no chat template, so it continues the text as it is")

    def clear(self) -> None:
        self._messages = []

    def answer(self, text: str) -> None:
        messages = [*self._messages, {"role": "user", "content": text}]
        prompt = text if self._is_raw else self._inputs.chat([*self._system, *messages])
        self._messages = [*messages, {"role": "assistant", "content": self._stream(prompt)}]

    def _stream(self, prompt: PromptType) -> str:
        engine, began = self._engine, time.perf_counter()
        # With no limit of the user's, the engine gives what fits, and the loop below ends it.
        limit = self._options.get(
            "max_tokens", max(_MAX_TOKENS, self._options.get("min_tokens", 0))
        )
        engine.add_request("answer", prompt, _params(self._options))
        text, num_tokens, reason = "", 0, None
        try:
            while not reason and num_tokens < limit:
                for output in engine.step():
                    (sample,) = output.outputs
                    print(sample.text, end="", flush=True)
                    text, reason = text + sample.text, sample.finish_reason
                    num_tokens += len(sample.token_ids)
        finally:
            engine.abort_request("answer")
            print(flush=True)
        if reason == "error":
            raise RuntimeError("the model could not go on; the line above has the likely causes")
        cut = "" if reason == "stop" else ", cut off by --max-tokens or the context's length"
        rate = num_tokens / (time.perf_counter() - began)
        logger.info("%d tokens at %.1f a second%s", num_tokens, rate, cut)
        return text
