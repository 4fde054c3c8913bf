import copy
import random

import pytest

from ferrule.text.detokenizer import Detokenizer, TextStream
from ferrule.text.stops import StopFilter, StopStrings
from tests.support.text import PYTHIA, SMOL, hub_tokenizer, sentencepiece_tokenizer

FRAGMENTS = ["龘", "🦜", "한국어", " ", "  ", "\n", "a", " f", "Hi", "é", "():", "\t"]


@pytest.fixture(params=[SMOL, PYTHIA, "sentencepiece"])
def tokenizer(request):
    is_made = request.param == "sentencepiece"
    return sentencepiece_tokenizer() if is_made else hub_tokenizer(request.param)


def pieces_of(detokenizer, token_ids):
    stream = TextStream(detokenizer)
    return [*map(stream.add, token_ids), stream.flush()]


def test_characters_that_span_tokens_arrive_whole(tokenizer):
    """text-generation-inference#333"""
    token_ids = tokenizer.encode("龘🦜한국어", add_special_tokens=False)
    pieces = pieces_of(Detokenizer(tokenizer, [tokenizer.eos_token_id]), token_ids)
    assert "".join(pieces) == "龘🦜한국어"
    assert "" in pieces[:-1]
    assert pieces[-1] == ""


def test_the_first_token_keeps_its_leading_space():
    """text-generation-inference#1024"""
    tokenizer = sentencepiece_tokenizer()
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("def f():\n", add_special_tokens=True))
    token_ids = tokenizer.wrapped.convert_tokens_to_ids(["▁▁", "▁", "▁a"])
    assert detokenizer.whole(token_ids) == "".join(pieces_of(detokenizer, token_ids)) == "    a"
    assert tokenizer.token_text(token_ids[-1]) == " a"


@pytest.mark.parametrize("skip", [True, False])
def test_prompt_and_output_equal_the_whole_decode(tokenizer, skip):
    rng = random.Random(0)

    def some_ids():
        token_ids = []
        for _ in range(rng.randint(1, 4)):
            text = "".join(rng.choices(FRAGMENTS, k=rng.randint(0, 4)))
            token_ids += tokenizer.encode(text, add_special_tokens=False)
            token_ids += rng.choice([[], [tokenizer.eos_token_id], [len(tokenizer.wrapped) + 3]])
        return token_ids

    for _ in range(300):
        prompt, output = some_ids(), some_ids()
        before = tokenizer.wrapped.decode(prompt, skip_special_tokens=skip)
        expected = tokenizer.wrapped.decode(prompt + output, skip_special_tokens=skip)
        detokenizer = Detokenizer(tokenizer, prompt, skip_special_tokens=skip)
        assert before + detokenizer.whole(output) == expected
        assert before + "".join(pieces_of(detokenizer, output)) == expected


def test_streams_of_stray_bytes_join_to_the_unstreamed_text(tokenizer):
    rng = random.Random(1)
    pool = tokenizer.encode("".join(FRAGMENTS), add_special_tokens=False)
    for _ in range(500):
        detokenizer = Detokenizer(tokenizer, rng.choices(pool, k=3))
        output = rng.choices(pool, k=rng.randint(0, 12))
        assert "".join(pieces_of(detokenizer, output)) == detokenizer.whole(output)


@pytest.mark.parametrize("skip", [True, False])
def test_tokens_texts_give_the_pieces_that_decoding_does(tokenizer, skip):
    assert tokenizer.is_piecewise
    slow, rng = copy.copy(tokenizer), random.Random(4)
    slow.is_piecewise = False
    pool = tokenizer.encode("".join(FRAGMENTS), add_special_tokens=False)
    pool += [tokenizer.eos_token_id, len(tokenizer.wrapped) + 3, *range(30, 40)]
    for _ in range(1000):
        prompt, output = rng.choices(pool, k=rng.randint(1, 3)), rng.choices(pool, k=16)
        pieces, expected = (
            pieces_of(Detokenizer(each, prompt, skip_special_tokens=skip), output)
            for each in (tokenizer, slow)
        )
        assert pieces == expected


def test_long_runs_of_stray_bytes_keep_the_work_for_a_token_bounded(tokenizer):
    rng = random.Random(3)
    pool = [*tokenizer.encode("龘🦜", add_special_tokens=False), len(tokenizer.wrapped) + 3]
    for _ in range(40):
        detokenizer = Detokenizer(tokenizer, tokenizer.encode("a", add_special_tokens=False))
        stream, text = TextStream(detokenizer), ""
        output = [rng.choice(pool[-3:])] * rng.randint(10, 100) + pool + rng.choices(pool, k=30)
        for token_id in output:
            text += stream.add(token_id)
            assert len(stream._pending_ids) < 32
        assert text + stream.flush() == detokenizer.whole(output)


def test_stop_strings_cut_where_a_plain_search_does():
    rng = random.Random(2)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stops, pieces = [word(5) for _ in range(4)], [word(3) for _ in range(8)]
        text, include = "".join(pieces), rng.random() < 0.5
        ends = ((end, s) for end in range(len(text) + 1) for s in stops if text[:end].endswith(s))
        end, match = next(ends, (len(text), None))
        expected = text[:end] if include else text[:end].removesuffix(match or "")

        stop_filter, shown = StopFilter(StopStrings(stops), include_stop=include), ""
        for piece in pieces:
            shown += stop_filter.add(piece)
            if stop_filter.match:
                break
        assert (shown + stop_filter.flush(), stop_filter.match) == (expected, match)
