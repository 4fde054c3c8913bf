"""Trying a chat template's format against the template itself, with no model."""

import json
import random
import re
from contextlib import suppress
from functools import cached_property
from itertools import count
from unittest.mock import patch

import jsonschema
import numpy as np
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Native
from transformers import PreTrainedTokenizerFast

from ferrule.scheduling.grammar.grammar import SPECIAL, Grammar
from ferrule.text.chat import render_chat
from ferrule.text.repairs import Repairs
from ferrule.text.replies.grammar import CallGrammar
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.replies.parser import Calling, ReplyParser
from ferrule.text.replies.pieces import Arguments, CallEnd, CallStart, Reasoning, Text
from ferrule.text.replies.thinking import Thinking, thinking_after
from ferrule.text.schemas.masks import for_mask
from ferrule.text.tokenizer import Tokenizer


def described(**properties):
    listed = {key: {"description": key} | schema for key, schema in properties.items()}
    return {"type": "object", "properties": listed, "additionalProperties": False}


SCHEMAS = {
    "edit_file": described(
        code={"type": "string"},
        dry={"type": "boolean"},
        line={"type": "integer"},
        tags={"type": "array", "items": {"type": "string"}},
        version={"type": "string"},
    )
    | {"required": ["code"]},
    "edit": described(
        level={"type": "integer", "minimum": 1, "maximum": 5},
        mode={"type": "string", "enum": ["fast", "safe"]},
        tag={"type": "string", "pattern": "^[a-c]{2}$"},
    )
    | {"required": ["mode"]},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
CODE = 'if a < b:\n    print("é 龘", {x})'
CALLS = [
    ("edit_file", {"code": CODE, "dry": True, "line": 20, "tags": ["a", "b"], "version": "3.10"}),
    ("edit", {"mode": "safe"}),
]
QUESTION = {"role": "user", "content": "Please mend it."}
_TAG = re.compile(r"\]<\]\w+\[>\[|<[^<>\s'{}+~]+>|\[/?[A-Z_]{4,}\]|\uff5cDSML\uff5c")


def parse(pieces, format, thinking=Thinking.OVER, tools=SCHEMAS):
    """The reasoning, the text, and each call's name, arguments and wholeness."""
    parser = ReplyParser(format, thinking, None if tools is None else Calling(tools))
    reasoning, text, calls, is_in_call = "", "", [], False
    for number, each in enumerate(pieces, 1):
        for piece in parser.add(each, is_last=number == len(pieces)):
            assert is_in_call == isinstance(piece, Arguments | CallEnd)
            match piece:
                case Reasoning():
                    reasoning += piece.text
                case Text():
                    text += piece.text
                case CallStart():
                    calls.append((piece.name, ""))
                case Arguments():
                    calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
                case CallEnd():
                    calls[-1] += (piece.is_whole,)
            is_in_call = isinstance(piece, CallStart | Arguments)
    assert not is_in_call
    return reasoning, text, calls


def parse_every_way(text, *settings):
    whole = parse([text], *settings)
    assert parse([*text, ""], *settings) == whole
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], *settings) == whole, cut
    return whole


def loaded(calls):
    assert all(is_whole for *_, is_whole in calls), calls
    return [(name, json.loads(arguments)) for name, arguments, _ in calls]


def byte_tokenizer(source, special=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    native = Native(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    native.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    native.decoder = decoders.ByteLevel()
    native.add_tokens([AddedToken(each, special=True, normalized=False) for each in special])
    ends = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=native, chat_template=source, **ends))


class Model:
    """What a model that was trained on a template would write."""

    def __init__(self, source, *, has_special_markers=False, parser=None):
        self.tokenizer = byte_tokenizer(source)
        if has_special_markers:
            written = self.prompt + self.turn(CALLS[:1]) + self.turn([], "a", "b")
            markers = {tag for tag in _TAG.findall(written) if "=" not in tag}
            markers -= {f"<{end}{key}>" for key in (*CALLS[0][1], "item") for end in ("", "/")}
            markers = {"\uff5cDSML\uff5c" if "DSML" in each else each for each in markers}
            self.tokenizer = byte_tokenizer(source, sorted(markers))
        self.model_format = ModelFormat.of(self.tokenizer, None, parser)
        self.format = self.model_format.format

    @cached_property
    def prompt(self):
        return self._render([], add_generation_prompt=True)

    def turn(self, calls, text="", reasoning=""):
        """The template's own rendering of a reply, or "" if it refuses."""
        message = {"role": "assistant", "content": text, "reasoning": reasoning}
        message["thinking"] = reasoning
        message["tool_calls"] = [
            {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": x}}
            for i, (name, x) in enumerate(calls)
        ]
        with suppress(ValueError):
            return self._render([message], add_generation_prompt=False)
        return ""

    def reply(self, *content):
        """A turn as the model writes it, with where that begins as to thinking."""
        turn, answer = self.turn(*content), self.turn([], "ANSWER")
        tags = [match.end() for match in re.finditer(r"[>\]\n:]|assistant", self.prompt)]
        start = max((end for end in tags if turn[:end] == self.prompt[:end]), default=0)
        header = answer.partition("ANSWER")[0]
        if "<|SYSTEM_TOKEN|>" in self.prompt:  # only the prompt has these instructions
            start = len(header)
        thinking = thinking_after(self.prompt[:start], self.format)
        reply, reasoning = turn[start:], self.format.reasoning
        if reasoning and reasoning.opening not in reply and not self.format.restart:
            thinking = Thinking.BEGUN if reasoning.closing in reply else Thinking.OVER
        for end in filter(
            None, (answer.partition("ANSWER")[2].strip(), "<|eom_id|>", "<|tool_response>")
        ):
            if not self.format.text and end not in self.format.calls[0].closing:
                reply = reply.rstrip().removesuffix(end)
        ends = r"<\|(\w+_OF_TURN_TOKEN|end_of_msg|content_model_end_sampling|return|eot_id)\|>.*"
        reply = re.sub(rf"{ends}|<\uff5cend.of.sentence\uff5c>.*", "", reply, flags=re.DOTALL)
        return (reply if "invoke" in reply else reply.removesuffix("<|eot|>")).rstrip(), thinking

    def grammar(self, thinking, tools=SCHEMAS, is_parallel=True):
        schemas = {name: x and for_mask(x).schema for name, x in tools.items()}
        lark = self.model_format.lark([self.tokenizer.eos_token_id])
        return CallGrammar(self.format, thinking, schemas, lark, is_parallel=is_parallel)

    def _render(self, turns, **options):
        with patch.object(Repairs, "of_messages", lambda _, messages: messages):
            text = render_chat([QUESTION, *turns], self.tokenizer, tools=TOOLS, **options)["prompt"]
        return text.rpartition(QUESTION["content"])[2]


class Masks:
    """llguidance's process, with one grammar at a time."""

    def __init__(self, matchers, tokenizer):
        self._matchers, self._tokenizer, self._keys = matchers, tokenizer, count()
        self._size = len(tokenizer.wrapped)
        tokens = map(tokenizer.token_bytes, range(self._size))
        vocabulary = [SPECIAL * (i in tokenizer.special_ids) + x for i, x in enumerate(tokens)]
        if vocabulary != matchers.vocabulary:
            matchers.close()
            matchers.vocabulary = vocabulary

    def accepts(self, grammar, text):
        """Whether the text is a whole sentence. Each token is tried against its mask."""
        key = self._compile(grammar)
        token_ids = self._tokenizer.encode(text, add_special_tokens=False)
        prefixes = [(key, i, token_ids[:i]) for i in range(len(token_ids) + 1)]
        masks = self._matchers.masks(prefixes)
        assert not isinstance(masks[0], str), masks[0]
        self._matchers.release(key, 0, is_last=True)
        return all(
            not isinstance(mask, str) and np.unpackbits(mask, bitorder="little")[token_id]
            for mask, token_id in zip(masks, [*token_ids, self._size], strict=True)
        )

    def sentences(self, grammar, number, start="", seed=0):
        """Random ones. They lean to the characters that close things."""
        key, rng = self._compile(grammar), random.Random(seed)
        tokenizer, weights = self._tokenizer, np.full(self._size + 1, 0.02)
        weights[tokenizer.encode('"}])</>', add_special_tokens=False)] = 3
        weights[256:] = 3
        first = tokenizer.encode(start, add_special_tokens=False)
        written, news, done = {i: [*first] for i in range(number)}, {}, []
        for _ in range(600):
            masks = self._matchers.masks([(key, i, news.get(i, first)) for i in written])
            for i, mask in zip(list(written), masks, strict=True):
                assert not isinstance(mask, str), (mask, tokenizer.decode(written[i]))
                allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
                news[i] = rng.choices(allowed, weights[allowed])
                written[i] += news[i]
                if news[i] == [self._size]:
                    done.append(tokenizer.decode(written.pop(i)[:-1]))
            if not written:
                break
        self._matchers.release(key, 0, is_last=True)
        return done

    def _compile(self, grammar):
        key, grammar = (
            next(self._keys),
            grammar if isinstance(grammar, Grammar) else Grammar("grammar", grammar),
        )
        self._matchers.compile(key, grammar)
        while self._matchers.is_compiling(key):
            self._matchers.poll(1)
        return key


def check_calls_come_back(model):
    """One call, and two if the template writes two."""
    for calls in (CALLS[:1], CALLS):
        if "safe" in model.turn(calls) or len(calls) == 1:
            reply, thinking = model.reply(calls)
            _, text, found = parse_every_way(reply, model.format, thinking)
            assert (text.strip(), loaded(found)) == ("", calls), reply


def check_reasoning_comes_back(model):
    for calls, answer in (([], "It is done."), (CALLS[1:], "")):
        reply, thinking = model.reply(calls, answer, "Let me see.")
        reasoning, text, found = parse_every_way(reply, model.format, thinking)
        assert reasoning.strip() == "Let me see." * ("Let me see." in reply), reply
        assert (text.strip(), loaded(found)) == (answer, calls), reply


def check_grammars(model, masks):
    """They take the template's own calls if those are valid, and make only valid calls."""

    def replies(**arguments):
        return model.reply([("edit", arguments)])

    reply, thinking = replies(level=3, mode="fast")
    reply = re.sub(r"'(\w+)'", r'"\1"', reply)
    for grammar in (model.grammar(thinking).forced(), model.grammar(thinking).free()):
        assert masks.accepts(grammar, reply), reply
        assert not masks.accepts(grammar, reply.replace("fast", "slow"))
        assert not masks.accepts(grammar, replies(level=3)[0])
    answer, thinking = model.reply([], "So a < b [1].")
    assert masks.accepts(model.grammar(thinking).free(), answer), answer

    sentences = masks.sentences(model.grammar(Thinking.OVER, {"edit": SCHEMAS["edit"]}).forced(), 6)
    assert sentences
    for sentence in sentences:
        _, text, found = parse([sentence], model.format)
        assert (text.strip(), bool(found)) == ("", True), sentence
        for name, arguments in loaded(found):
            jsonschema.validate(arguments, SCHEMAS[name])
