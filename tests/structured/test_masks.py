"""The masks from llguidance's process, against what the schema says of each token."""

import json
import os
from contextlib import closing

import numpy as np
import pytest

from ferrule.ipc.shared_rows import SharedRows
from ferrule.scheduling.grammar.grammar import Grammar
from ferrule.scheduling.grammar.matchers import Matchers

MOST = 40
RUNS = [letter * count for letter in "aé" for count in range(1, MOST + 3)]
TOKENS = ['"', *RUNS, *(run + '"' for run in RUNS)]
QUOTE, A = 0, 1


@pytest.mark.parametrize("vocab_size", [191, 192, 193])  # where the bit for the end takes a word
def test_a_string_takes_the_tokens_that_it_has_room_for(vocab_size):
    tokens = TOKENS + ["\n" * count for count in range(1, vocab_size - len(TOKENS) + 1)]
    with closing(Matchers()) as matchers:
        matchers.vocabulary = [token.encode() for token in tokens]
        matchers.compile(0, Grammar("json", json.dumps({"type": "string", "maxLength": MOST})))
        while matchers.is_compiling(0):
            matchers.poll(1)
        for lengths in ([0], range(1, MOST + 1)):  # the shared rows must grow
            masks = matchers.masks([(0, length, [QUOTE] + [A] * length) for length in lengths])
            for length, mask in zip(lengths, masks, strict=True):
                fits = ["\n" not in x and length + len(x.rstrip('"')) <= MOST for x in tokens]
                assert bits(mask, vocab_size + 1) == [*fits, False]
        (mask,) = matchers.masks([(0, 0, [QUOTE])])
        assert bits(mask, vocab_size + 1) == [False] * vocab_size + [True]


def bits(mask, count):
    return np.unpackbits(mask, bitorder="little")[:count].tolist()


@pytest.mark.parametrize("has_memfd", [True, False])
def test_shared_rows_keep_their_bytes_whichever_side_grows_them(monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    with closing(SharedRows(12)) as ours, closing(SharedRows(12, os.dup(ours.fileno()))) as theirs:
        theirs.first(900)[:] = 7
        (early := ours.first(1))[:] = 1
        ours.first(3000)[-1] = 9
        assert theirs.first(3000)[:, 0].tolist() == [1] + [7] * 899 + [0] * 2099 + [9]
    assert early.tolist() == [[1] * 12]
