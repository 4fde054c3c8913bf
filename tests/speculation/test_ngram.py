"""The lookup, against a search of the whole text."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from ferrule.scheduling.speculation.ngram import NgramLookup
from ferrule.scheduling.speculation.proposer import NO_GUESS
from tests.support.simulator import make_info


class Texts:
    def __init__(self, shortest, longest, max_len=2048):
        info = make_info(max_model_len=max_len, num_blocks=2**18, max_num_seqs=4)
        self.lookup = NgramLookup(info, shortest, longest)
        self.batch = SimpleNamespace(
            token_ids=np.zeros((4, max_len), np.int32),
            num_tokens=np.zeros(4, np.int32),
            generations=np.zeros(4, np.int64),
        )

    def guesses(self, texts, length=4):
        for row, text in texts.items():
            self.batch.token_ids[row, : len(text)], self.batch.num_tokens[row] = text, len(text)
        rows = np.array(list(texts))
        return self.lookup.propose(self.batch, rows, np.full(len(rows), length)).tolist()


def continuations(text, size):
    """What follows each earlier place of the text's last `size` tokens."""
    ends = [end for end in range(size, len(text)) if text[end - size : end] == text[-size:]]
    return [(text[end:] * 4)[:4] for end in ends]


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 4), (3, 20)])
def test_a_guess_continues_the_longest_match(shortest, longest):
    rng, rig, texts, num_found = random.Random(0), Texts(shortest, longest), [[], [], [], []], 0
    for _ in range(60):
        rows = rng.sample(range(4), rng.randint(1, 4))
        for row in rows:
            if rng.random() < 0.2 or len(texts[row]) > 400:
                texts[row] = []
                rig.batch.generations[row] += 1
            texts[row] += rng.choices(range(6), k=rng.choice([1, 1, 2, 5, 30, 300]))
        for row, guesses in zip(rows, rig.guesses({r: texts[r] for r in rows}), strict=True):
            options = (continuations(texts[row], n) for n in range(longest, shortest - 1, -1))
            assert guesses in next(filter(None, options), [[NO_GUESS] * 4])
            num_found += guesses[0] != NO_GUESS
    assert num_found > 50


def test_a_copy_keeps_to_its_source_where_the_ngram_recurs():
    rig, source = Texts(2, 2), [1, 2, 3, 8, 9, 4, 5, 6, 8, 9, 7, 7, 0]
    assert rig.guesses({0: [*source, 1, 2]}, 2) == [[3, 8]]
    assert rig.guesses({0: [*source, 1, 2, 3, 8, 9]}, 3) == [[4, 5, 6]]


def test_the_start_of_a_long_context_is_found_and_each_token_is_indexed_once():
    rig, text = Texts(3, 5, 32_768), list(range(32_000))
    assert rig.guesses({1: text}) == [[NO_GUESS] * 4]
    sizes, enter = [], rig.lookup._enter
    rig.lookup._enter = lambda state, rows, ends: (
        sizes.append(len(ends)),
        enter(state, rows, ends),
    )
    assert rig.guesses({1: [*text, 0, 1, 2]}) == [[3, 4, 5, 6]]
    assert sizes == [3]
