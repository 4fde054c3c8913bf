"""The process that runs llguidance: `python -m ferrule.scheduling.grammar.main SOCKET_FD ROWS_FD`.

It is apart because llguidance holds the GIL while it indexes a vocabulary, and because a schema
of some tens of kilobytes can overflow its stack.
"""

import json
import os
import re
import resource
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from ferrule.backend.host import num_host_cores
from ferrule.ipc.channel import Channel
from ferrule.ipc.shared_rows import SharedRows

from .grammar import SPECIAL, Grammar
from .messages import (
    Advance,
    Command,
    Compile,
    Compiled,
    Load,
    LookAhead,
    Masks,
    Release,
    Sample,
    mask_bytes,
)

_LIMITS = LLParserLimits(verbose_errors=False)  # or errors would quote the output
# llguidance's own guess takes `?start:` for GBNF, and a GBNF rule named `start` for Lark.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# A slice is a set of tokens that a mask takes whole if the grammar allows all that match its regex.
# The rest are tried byte by byte. llguidance's own go up to 10, 30 and any number of characters,
# so that a string with room for nine more has all of the vocabulary tried.
_SLICES = [
    r"[ \n\r\t]+",
    *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in (5, 8, 12, 16, 32, "")),
]


class _Vocabulary:
    """As llguidance reads one. Its end-of-text token is one more id, past the model's own."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = [*tokens, SPECIAL + b"<end>"], len(tokens)

    def __call__(self, text: bytes) -> list[int]:
        """Under `no_forcing`, it is never asked to tokenise."""
        return []


@dataclass(slots=True)
class _Compiled:
    start: LLMatcher | None = None
    error: str = ""
    samples: dict[Sample, LLMatcher] = field(default_factory=dict)
    """Copies share a lexer and its limits, so two callers never share a `start`."""


class _Matchers:
    def __init__(self, channel: Channel[Command], rows_descriptor: int) -> None:
        self._channel, self._rows_descriptor = channel, rows_descriptor
        self._grammars: dict[int, _Compiled] = {}
        self._threads = ThreadPoolExecutor(4)

    def obey(self, command: Command) -> None:
        match command:
            case Load(vocabulary):
                wrapper = llguidance.TokenizerWrapper(_Vocabulary(vocabulary))
                self._tokenizer = LLTokenizer(wrapper, slices=_SLICES)
                self._rows = SharedRows(mask_bytes(len(vocabulary)), self._rows_descriptor)
            case Compile(key, grammar):
                self._grammars[key] = _Compiled()
                self._threads.submit(self._compile, key, grammar, self._grammars[key])
            case Advance(samples):
                self._channel.send(self._advance(samples))
            case LookAhead(samples):
                self._channel.send(self._look_ahead(samples))
            case Release(key, None):
                del self._grammars[key]
            case Release(key, tuple(sample)):
                self._grammars[key].samples.pop(sample, None)

    @cached_property
    def _executor(self) -> LLExecutor:
        """By itself it leaves a core free, which few cannot spare while the engine waits."""
        num_cores = num_host_cores(logical=True)
        return LLExecutor(num_cores if num_cores <= 4 else None)

    def _compile(self, key: int, grammar: Grammar, compiled: _Compiled) -> None:
        if key not in self._grammars:
            return
        began = time.thread_time()
        try:
            start = LLMatcher(self._tokenizer, _source(grammar), log_level=0, limits=_LIMITS)
            start.compute_bitmask()  # shows up a grammar that nothing can begin
            compiled.start, compiled.error = start, start.get_error()
        except BaseException as error:  # Rust's panics are no Exception
            compiled.error = str(error) or type(error).__name__
        self._channel.send(Compiled(key, compiled.error, time.thread_time() - began))

    def _advance(self, samples: list[tuple[int, Sample, list[int]]]) -> Masks:
        matchers = [self._matcher(key, sample) for key, sample, _ in samples]
        for matcher, (*_, token_ids) in zip(matchers, samples, strict=True):
            if token_ids and not isinstance(matcher, str):
                matcher.consume_tokens(token_ids)
        return self._masks(matchers)

    def _look_ahead(self, samples: list[tuple[int, Sample, list[int]]]) -> Masks:
        """On copies, since no rollback undoes the error of a guess that does not fit."""
        matchers = []
        for key, sample, guesses in samples:
            matcher = self._matcher(key, sample)
            for guess in guesses:
                if not isinstance(matcher, str):
                    (matcher := matcher.deep_copy()).consume_token(guess)
                matchers.append(matcher)
        return self._masks(matchers)

    def _matcher(self, key: int, sample: Sample) -> LLMatcher | str:
        """The sample's, or why its grammar has none."""
        compiled = self._grammars[key]
        if compiled.start is None:
            return compiled.error
        if sample not in compiled.samples:
            compiled.samples[sample] = compiled.start.deep_copy()
        return compiled.samples[sample]

    def _masks(self, matchers: list[LLMatcher | str]) -> Masks:
        live = [(each, place) for place, each in enumerate(matchers) if not isinstance(each, str)]
        errors = {place: each for place, each in enumerate(matchers) if isinstance(each, str)}
        bits = self._rows.first(len(matchers)).view(np.int32)
        if live:
            llguidance.numpy.fill_next_token_bitmask_par(self._executor, live, bits)
        errors |= {place: matcher.get_error() for matcher, place in live if matcher.is_error()}
        return Masks(errors)


def _source(grammar: Grammar) -> str:
    """Forcing would leave one spelling of a fixed text, which a request may have banned."""
    answer: dict[str, Any]
    if grammar.kind == "json":
        answer = {"json_schema": json.loads(grammar.text)}
    elif grammar.kind == "regex":
        answer = {"lark_grammar": f"start: /{llguidance.regex_to_lark(grammar.text, 'dw')}/"}
    else:
        is_gbnf = _GBNF_RULE.search(grammar.text)
        answer = {"lark_grammar": gbnf_to_lark(grammar.text) if is_gbnf else grammar.text}
    rules = f"thinking @answer\n{grammar.thinking}" if grammar.thinking else "@answer"
    whole = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\nstart: {rules}'}
    return json.dumps({"grammars": [whole, {"name": "answer", **answer}]})


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that drains still needs this process
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = Channel[Command](socket.socket(fileno=int(sys.argv[1])), Command)
    matchers = _Matchers(channel, int(sys.argv[2]))
    try:
        while True:
            for command in channel.receive(wait=True):
                matchers.obey(command)
    except EOFError:
        os._exit(0)  # without waiting for a compilation


if __name__ == "__main__":
    main()
