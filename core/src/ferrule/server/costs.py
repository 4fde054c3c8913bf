"""What a request costs. Each part is charged to its account before the work that it stands for.

Prices are bytes, in the front end and the engine's process together, rounded up from what they
were measured to take. A microsecond of Python counts as some 200 bytes.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from ferrule.backend.layout import Ints
from ferrule.frontend.inputs import Submission
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.text.checks import InputError
from ferrule.text.messages import has_images
from ferrule.text.tokenizer import Tokenizer

from .args import ServerArgs
from .bodies import JsonSize, check_size, measure_json
from .budget import Account, Budget, Item
from .constraints import given_constraints
from .errors import ApiError
from .protocol import Body, ChatBody, CompletionBody, Generation, TokenizeBody

BODY = Item("its body")
PARSED_BODY = Item("the values in its body")
LARGE_BYTES = 2**25
"""A request that costs more has threads apart, so that it never keeps a small one waiting."""

# What comes in:
_VALUE, _STRING, _CONTAINER, _JSON_BYTE = 40, 64, 128, 2
_INDENT = 64  # for each level of each value, which a template may write as four spaces
_TOKENIZED_BYTE = 128  # of one text. Those of a list take turns, so only their work adds up:
_LISTED_BYTE = 4
_CALL = 4096
_LIST_ENTRY = 256
_WORD, _WORD_BYTE, _HELD_WORD_BYTE = 8192, 512, 48  # stop strings and bad words
_GRAMMAR_CHAR, _STEP = 64, 200
_SCHEMA_CHECKS = 2**24
# A template may write twice what was sent, and run this long, for the price of the text.
_TEMPLATE_CHARS, _TEMPLATE_SECONDS = 2**16, 0.05
# Some take seconds for an agent's history. In the threads of large requests, time is cheaper.
_SECOND, _LARGE_SECOND = 200_000_000, 16_000_000
# What waits:
_PROMPT, _PROMPT_TOKEN, _PROMPT_CHAR = 8192, 16, 2
_IMAGE_BYTE = 3
# What goes out:
_CHOICE, _TOKEN, _CHAR, _LOGPROB = 2048, 64, 8, 512
_ROUTED_BYTE = 4  # in pieces, joined, and in base64
_USUAL_CHARS_PER_TOKEN = 4
# Few samples run to `max_tokens`. One that passes this is charged as it goes.
_USUAL_OUTPUT_TOKENS = 256
_GROWTH_BYTES = 2**16


def charge_json(account: Account, size: JsonSize) -> None:
    account.hold(PARSED_BODY, _parsed_bytes(size))


def charge_stored_json(account: Account, data: bytes, size: JsonSize, args: ServerArgs) -> None:
    """For what a body refers to, as if it had been sent. It is added to the body's `size`."""
    stored = measure_json(data)
    size.num_values += stored.num_values
    size.total_depth += stored.total_depth
    check_size(size, args.max_json_depth, args.max_json_values)
    account.spend(Item("the stored responses that it names"), _CALL + len(data) * _CHAR)
    charge_json(account, stored)


def charge_kept(account: Account, *values: object, num_bytes: int) -> None:
    """For JSON data and bytes of the request that stay until its reply is whole."""
    size = measure_json(msgspec.json.encode(values))
    account.hold(Item("what its response repeats"), _parsed_bytes(size) + num_bytes)


def charge_fields(account: Account, body: Body, size: JsonSize, args: ServerArgs) -> None:
    """All that the body shows by itself. The JSON inside its strings is added to `size`."""
    item = Item("the JSON inside its strings")
    for text in _json_in_strings(body):
        inner = measure_json(text.encode())
        size.num_values += inner.num_values
        size.total_depth += inner.total_depth
        check_size(size, args.max_json_depth, args.max_json_values)
        account.spend(item, _CALL + _parsed_bytes(inner))

    if isinstance(body, ChatBody) and body.messages is not None:
        nbytes = _chat_bytes(body)
        what = f"{nbytes} bytes of messages and tools, in a body of {size.num_values} values"
        account.spend(Item(what, "messages"), nbytes * _TOKENIZED_BYTE + size.total_depth * _INDENT)
    if isinstance(body, CompletionBody | TokenizeBody) and body.prompt:
        texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if not isinstance(texts[0], int):
            sizes = [_utf8_bytes(text) for text in texts if isinstance(text, str)]
            nbytes = max(sizes, default=0) * _TOKENIZED_BYTE + sum(sizes) * _LISTED_BYTE
            account.spend(Item(f"{sum(sizes)} bytes of prompt", "prompt"), nbytes)
    if isinstance(body, Generation):
        _charge_lists(account, body)
        for name, constraint in given_constraints(body).items():
            nbytes = len(msgspec.json.encode(constraint))
            account.spend(Item(f"the {nbytes} bytes of {name}", name), nbytes * _GRAMMAR_CHAR)


class BecameLargeError(InputError):
    """The request must begin again, as a large one."""


class TemplateMeter:
    """Charges for a chat template's work as it goes, since nothing tells what that will be.

    Published ones scan all messages for each message, or repeat the tools or a call's name.
    """

    _TEXT = Item("the text that the chat template makes of its messages and tools", "messages")
    _TIME = Item("the time that the chat template takes over its messages", "messages")

    def __init__(self, account: Account) -> None:
        self._account, self._is_large = account, account.total > LARGE_BYTES
        self._num_paid_chars = 2 * account.total // _TOKENIZED_BYTE + _TEMPLATE_CHARS
        self._paid_until = time.thread_time() + _TEMPLATE_SECONDS

    def __call__(self, num_chars: int) -> None:
        self._num_paid_chars -= num_chars
        seconds = time.thread_time() - self._paid_until
        if self._num_paid_chars >= 0 and seconds <= 0:
            return
        if self._num_paid_chars < 0:
            self._account.spend(self._TEXT, -self._num_paid_chars * _TOKENIZED_BYTE)
            self._num_paid_chars = 0
        if seconds > 0:
            price = _LARGE_SECOND if self._is_large else _SECOND
            self._account.spend(self._TIME, int(seconds * price))
            self._paid_until += seconds
        if self._account.total > LARGE_BYTES and not self._is_large:
            raise BecameLargeError("the chat is a large one", "messages")


def most_text(budget: Budget) -> int:
    """The bytes that one request may have tokenised."""
    return budget.max_request_bytes // _TOKENIZED_BYTE


def plain_text(body: CompletionBody | ChatBody) -> str:
    """The longest prompt, or what the messages say, from a body that has not been checked yet."""
    if isinstance(body, CompletionBody):
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        return max((each for each in prompts if isinstance(each, str)), key=len, default="")
    texts = []
    for content in (_get(message, "content") for message in body.messages):
        texts += [_get(x, "text") for x in content] if isinstance(content, list) else [content]
    return "\n".join(text for text in texts if isinstance(text, str))


def charge_grammar(account: Account, grammar: Grammar, parameter: str, num_rows: int) -> None:
    """llguidance copies the text for each sample that runs."""
    item = Item(f"a constraint of {len(grammar.text)} characters", parameter)
    account.hold(item, grammar.nbytes + len(grammar.text) * (_GRAMMAR_CHAR + num_rows))


def charge_steps(account: Account, what: str, num_steps: int) -> None:
    """For what `ferrule.text.work` counts."""
    account.spend(Item(what), num_steps * _STEP)


def charge_schema_checks(account: Account, parameter: str) -> None:
    """For the time that they are allowed. What a longer reply adds is paid with its tokens."""
    account.spend(Item("checking the reply against its schema", parameter), _SCHEMA_CHECKS)


def charge_choices(account: Account, num_prompts: int, n: int) -> None:
    account.hold_places(num_prompts)
    item = Item(f"n={n} choices for each of {num_prompts} prompts", "n")
    account.hold(item, num_prompts * (_PROMPT + n * _CHOICE))


def charge_prompt(account: Account, submission: Submission) -> None:
    request, item = submission.request, Item("the tokens of its prompts", "prompt")
    num_tokens, num_chars = len(request.prompt_ids), len(submission.prompt_text or "")
    account.hold(item, num_tokens * _PROMPT_TOKEN + num_chars * _PROMPT_CHAR)
    account.spend(item, num_tokens * _VALUE)
    if request.images:
        item = Item(f"{len(request.images)} images", "messages")
        account.hold(item, sum(image.nbytes for image in request.images) * _IMAGE_BYTE)


def charge_tokens(account: Account, num_tokens: int) -> None:
    """For those of `/tokenize` and `/detokenize`."""
    account.hold(Item("its tokens"), num_tokens * _TOKEN)


def charge_text(account: Account, parameter: str, num_chars: int, num_copies: int = 1) -> None:
    """For text that the reply repeats from the request."""
    copies = f"{num_copies} copies of " * (num_copies > 1)
    item = Item(f"{copies}the text that {parameter} puts in the reply", parameter)
    account.hold(item, num_copies * num_chars * _CHAR)


def charge_prompt_in_reply(
    account: Account,
    submission: Submission,
    tokenizer: Tokenizer | None,
    *,
    with_ids: bool,
    num_copies: int,
) -> None:
    request, copies = submission.request, f"{num_copies} copies of " * (num_copies > 1)
    num_tokens = len(request.prompt_ids)
    if with_ids:
        item = Item(f"{copies}the prompt's token ids", "return_token_ids")
        account.hold(item, num_copies * num_tokens * _TOKEN)
    if (k := request.prompt_logprobs) is not None:
        item = Item(f"{copies}{k + 1} logprobs for each prompt token", "prompt_logprobs")
        nbytes = num_tokens * _token_bytes(k) + count_chars(request.prompt_ids, tokenizer) * _CHAR
        account.hold(item, num_copies * nbytes)


def charge_routed_experts(
    account: Account, submission: Submission, max_len: int, token_bytes: int
) -> None:
    """Each sample keeps all of them until it ends, even in a stream."""
    if token_bytes:
        request = submission.request
        most = min(len(request.prompt_ids) + (request.max_tokens or max_len), max_len)
        item = Item(f"the routed experts of {request.n} times {most} tokens", "max_tokens")
        num_tokens = request.n * max(most - request.routed_experts_start, 0)
        account.hold(item, num_tokens * token_bytes * _ROUTED_BYTE)


def count_chars(token_ids: Ints, tokenizer: Tokenizer | None) -> int:
    """How long a text they make, without making it. One token can be hundreds of characters."""
    if tokenizer is None:
        return 0
    distinct, counts = np.unique(token_ids, return_counts=True)
    return int(counts @ [len(tokenizer.token_text(each)) for each in distinct.tolist()])


class OutputMeter:
    """Counts the generated tokens that wait to be sent, as nothing tells how many will come.

    The least that they are likely to take is charged beforehand, and the rest as it arrives.
    """

    def __init__(
        self, account: Account, submissions: list[Submission], max_model_len: int, is_streamed: bool
    ) -> None:
        params, k = submissions[0].params, submissions[0].request.logprobs
        self._account = account
        self._token_bytes = _token_bytes(k)
        self._char_bytes = _CHAR if k is None else 3 * _CHAR  # logprobs spell it out again
        logprobs = "" if k is None else f", with {k + 1} logprobs each"
        what = f"the new tokens of {len(submissions) * params.n} choices{logprobs}"
        self._item = Item(what, "max_tokens")

        most = params.max_tokens or max_model_len
        likely = most if params.ignore_eos else max(params.min_tokens, _USUAL_OUTPUT_TOKENS)
        likely = 1 if is_streamed else min(likely, most)
        rooms = (max_model_len - len(each.request.prompt_ids) for each in submissions)
        num_tokens = params.n * sum(min(likely, room) for room in rooms)
        self._paid = num_tokens * (self._token_bytes + _USUAL_CHARS_PER_TOKEN * self._char_bytes)
        account.hold(self._item, self._paid)
        self.nbytes = 0
        """Set it back when the tokens are sent."""
        self._errors: list[Exception] = []
        self.on_error: Callable[[], object] | None = None

    def add(self, num_tokens: int, num_chars: int) -> None:
        self.nbytes += num_tokens * self._token_bytes + num_chars * self._char_bytes
        if self.nbytes > self._paid and self.on_error and not self._errors:
            more = max(self.nbytes - self._paid, _GROWTH_BYTES)
            self._paid += more
            try:
                self._account.grow(self._item, more)
            except (ValueError, ApiError) as error:
                self._errors.append(error.with_traceback(None))
                self.on_error()

    def check(self) -> None:
        """Raise if the reply has outgrown what it may hold."""
        if self._errors:
            raise self._errors.pop()


def _token_bytes(num_top_logprobs: int | None) -> int:
    return _TOKEN if num_top_logprobs is None else 2 * _TOKEN + (num_top_logprobs + 1) * _LOGPROB


def _parsed_bytes(size: JsonSize) -> int:
    objects = size.num_values * _VALUE + size.num_strings * _STRING
    return objects + size.num_containers * _CONTAINER + size.nbytes * _JSON_BYTE


def _charge_lists(account: Account, body: Generation) -> None:
    for name in ("stop_token_ids", "logit_bias", "allowed_token_ids", "guided_choice"):
        if entries := getattr(body, name):
            item = Item(f"the {len(entries)} entries of {name}", name)
            account.hold(item, len(entries) * _LIST_ENTRY)
    for name, num_spellings in (("stop", 1), ("bad_words", 2)):
        if given := getattr(body, name):
            words = [given] if isinstance(given, str) else given
            nbytes = sum(map(_utf8_bytes, words))
            item = Item(f"the {len(words)} strings of {name}, of {nbytes} bytes in all", name)
            account.spend(item, len(words) * _WORD + num_spellings * nbytes * _WORD_BYTE)
            account.hold(item, len(words) * _LIST_ENTRY + nbytes * _HELD_WORD_BYTE)


def _json_in_strings(body: Body) -> Iterator[str]:
    """Those that will be parsed: a schema as text, and the arguments of earlier calls."""
    found: list[object] = []
    if isinstance(body, Generation):
        found += [body.guided_json, _get(body.structured_outputs, "json")]
    for message in (body.messages or ()) if isinstance(body, ChatBody) else ():
        if isinstance(calls := _get(message, "tool_calls"), list):
            found += (_get(_get(call, "function"), "arguments") for call in calls)
    return (each for each in found if isinstance(each, str))


def _chat_bytes(body: ChatBody) -> int:
    """Of all that a template can write. Images are no text."""
    messages = body.messages
    if has_images(messages):
        messages = list(map(_without_images, messages))
    given = messages, body.tools, body.documents, body.chat_template, body.chat_template_kwargs
    return len(msgspec.json.encode(given))


def _without_images(message: Any) -> Any:
    if not isinstance(parts := _get(message, "content"), list):
        return message
    return message | {"content": [x for x in parts if not has_images([{"content": [x]}])]}


def _get(fields: object, key: str) -> object:
    """From a body that has not been checked yet."""
    return fields.get(key) if isinstance(fields, dict) else None


def _utf8_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())
