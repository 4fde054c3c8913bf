"""A thinking budget forces its marker at the same place, however far the host works ahead."""

from contextlib import closing

import numpy as np
import pytest

from ferrule.scheduling.engine import Engine
from ferrule.scheduling.request import Request
from ferrule.scheduling.thinking_budget import ThinkingBudget
from tests.support.simulator import Simulator, make_info

VOCABULARY = [b"a", b"b", b"c", b"d", b"e", b"f", b"g", b"h", b"<", b"/", b"</", b">"]
CLOSING = b"</>"


def text(info, seed, budget):
    fields = {"seed": seed, "max_tokens": 30, "thinking_budget": budget, "vocabulary": VOCABULARY}
    token_ids = []
    with closing(Engine(Simulator(info))) as engine:
        engine.add(Request(request_id="a", prompt_ids=np.array([1, 2], np.int32), **fields))
        while engine.has_unfinished:
            token_ids += (token_id for update in engine.step() for token_id in update.token_ids)
    return [VOCABULARY[token_id] for token_id in token_ids]


@pytest.mark.parametrize(
    "sizes", [{"overlap": 0}, {"overlap": 2}, {"defers_sampling": True}, {"num_stages": 2}], ids=str
)
def test_the_marker_is_forced_unless_it_has_come_in_any_spelling(sizes):
    info, num_forced = make_info(**sizes), 0
    budget = ThinkingBudget(20, b"", 0, (CLOSING,), closing_ids=(10, 11))
    for seed in range(30):
        free, limited = text(info, seed, None), text(info, seed, budget)
        if CLOSING in b"".join(free[:20]):
            assert limited == free
        else:
            num_forced += 1
            assert limited[:20] == free[:20]
            assert CLOSING in b"".join(limited[19:22])
    assert 0 < num_forced < 30
