"""A chat's ids come from the cache piece by piece, and always equal those of the whole."""

import random
from functools import partial

import pytest
from tokenizers import AddedToken

from ferrule.frontend import token_cache
from ferrule.frontend.token_cache import TokenCache
from ferrule.text.chat import render_chat
from ferrule.text.tokenizer import Tokenizer
from tests.support.text import PYTHIA, SMOL, hub_tokenizer, sentencepiece_tokenizer

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{{ m.content[:2] }}"
    "{{ eos_token }}{% endfor %}"
)
MARKERS = ["<|im_start|>", "<|im_end|>"]
# Each is a way in which what stands before a marker could change how it is matched.
NEIGHBOURS = ["a<|im", "<|im_end|>a", "|><|", "<|im_", "Hi", "  ", "<|im_end|><|im_start|>"]
BITS = [*MARKERS, *NEIGHBOURS, "</s>", "<|endoftext|>", *" \n\taé1<|>中", "e\u0301", " Hi", "\n\n"]


def odd_tokenizer(draw):
    """Llama 2's kind, whose first piece is special, with added tokens of every sort."""
    wrapped = sentencepiece_tokenizer.__wrapped__().wrapped
    for content in (*MARKERS, *draw.sample(NEIGHBOURS, draw.randint(0, 2))):
        flags = ("lstrip", "rstrip", "single_word", "normalized")
        chosen = {flag: draw.random() < 0.2 for flag in flags}
        wrapped.add_tokens([AddedToken(content, special=content in MARKERS, **chosen)])
    return Tokenizer(wrapped)


def render(tokenizer, messages, cache=None, salt=None):
    pieces = partial(cache.encode, salt=salt) if cache else None
    prompt = render_chat(messages, tokenizer, template=TEMPLATE, encode_in_pieces=pieces)
    return list(prompt["prompt_token_ids"])


@pytest.mark.parametrize("kind", [SMOL, PYTHIA, *range(60)])
def test_ids_are_those_of_the_whole_text(kind, monkeypatch):
    draw = random.Random(kind)
    tokenizer = hub_tokenizer(kind) if isinstance(kind, str) else odd_tokenizer(draw)
    cache = TokenCache(tokenizer, max_bytes=20_000)
    for _ in range(30 if isinstance(kind, str) else 5):
        monkeypatch.setattr(token_cache, "_MIN_PIECE_CHARS", draw.choice([1, 1, 7, 40]))
        messages = []
        for _ in range(6):
            content = "".join(draw.choices(BITS, k=draw.randint(0, 6)))
            turn = {"role": draw.choice(["user", "assistant", "assistant"]), "content": content}
            messages.insert(draw.choice([len(messages)] * 3 + [0]), turn)
            assert render(tokenizer, messages, cache) == render(tokenizer, messages), messages


@pytest.fixture
def tokenised(monkeypatch):
    """How many characters one rendering has tokenised."""
    tokenizer, sizes = hub_tokenizer(SMOL), []
    encode = tokenizer.encode

    def counting(text, **options):
        sizes.append(len(text))
        return encode(text, **options)

    def tokenised(num_turns, cache, salt=None):
        sizes.clear()
        messages = [{"role": "user", "content": f"{i} " + "word " * 400} for i in range(num_turns)]
        render(tokenizer, messages, cache, salt)
        return sum(sizes)

    monkeypatch.setattr(tokenizer, "encode", counting)
    return tokenised


def test_a_turn_tokenises_only_what_it_adds_and_salts_share_nothing(tokenised):
    cache = TokenCache(hub_tokenizer(SMOL))
    whole = tokenised(50, cache)
    assert whole > 100_000
    assert tokenised(51, cache) < 2500
    assert tokenised(50, cache, "a") == tokenised(50, cache, "b") == whole
    assert tokenised(50, cache, "a") < 500


def test_memory_is_bounded(tokenised):
    cache = TokenCache(hub_tokenizer(SMOL), max_bytes=50_000)
    whole = tokenised(50, cache)
    assert 40_000 < cache._pieces.currsize <= 50_000
    assert tokenised(50, cache) == whole
    assert tokenised(1, TokenCache(hub_tokenizer(SMOL), max_bytes=100)) > 2000
