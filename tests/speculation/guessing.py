"""Proposers that know the answer, and clocks that make speculation's choices repeatable."""

import itertools
from collections import Counter

import numpy as np

from ferrule.backend import Graphs
from ferrule.scheduling.sequences import RunningBatch
from ferrule.scheduling.speculation import speculator
from ferrule.scheduling.speculation.acceptance import Acceptance
from ferrule.scheduling.speculation.proposer import NO_GUESS

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
ON_A_GPU = {"device": "cuda", "deterministic": True, "gpu_memory_utilization": 0.04}


class Oracle:
    """It guesses what `answer(sequence)` says the output will be, as `garble` leaves that."""

    def __init__(self, answer, garble=lambda guesses: guesses, *, is_cheap=True):
        self._answer, self._garble, self.is_cheap = answer, garble, is_cheap
        self.num_calls = 0

    def propose(self, batch, rows, lengths):
        self.num_calls += 1
        guesses = np.full((len(rows), lengths.max()), NO_GUESS, np.int32)
        for at, row in enumerate(rows):
            sequence = batch.sequences[row]
            rest = self._answer(sequence)[
                batch.num_tokens[row] - sequence.request_state.prompt_len :
            ]
            own = self._garble([*rest, *[0] * lengths.max()][: lengths.max()])
            guesses[at, : len(own)] = own
        return guesses

    def remember(self, batch, row):
        pass

    def forget(self):
        pass

    def close(self):
        pass


def make_drafts_free(monkeypatch):
    """Every step seems to take as long as any other."""
    monkeypatch.setattr(speculator, "perf_counter", itertools.count().__next__)


def draft_in_full(monkeypatch):
    """However few guesses are accepted."""
    make_drafts_free(monkeypatch)
    monkeypatch.setattr(speculator, "_RESTS", (0,))
    monkeypatch.setattr(speculator, "_DRAFTER_RESTS", (0,))
    monkeypatch.setattr(Acceptance, "add", lambda *_: None)


def overlap_on_the_cpu(monkeypatch):
    """As on a GPU: the host runs a step ahead, of drafts too, and sampling can be deferred."""
    from ferrule_cpu.attention import CpuAttention  # which XLA's environment lacks
    from ferrule_cpu.backend import CpuBackend

    def position_cells(_, plan, layout):
        return {"seq_lens": np.arange(len(layout.seq_lens)).repeat(layout.query_lens)}

    monkeypatch.setattr(CpuBackend, "overlap", 1)
    monkeypatch.setattr(CpuBackend, "features", CpuBackend.features | {"overlapped_drafts"})
    monkeypatch.setattr(CpuAttention, "position_cells", position_cells)
    monkeypatch.setattr(Graphs, "retains_logits", True)


def count_lags(monkeypatch):
    """Returns how often each lag has come about in a draft that the host ran ahead of."""
    lags, settle = Counter(), RunningBatch.settle_draft

    def counting(batch, row, num_kept):
        if length := int(batch.max_lags[row]):
            lags[length + 1 - num_kept] += 1
        settle(batch, row, num_kept)

    monkeypatch.setattr(RunningBatch, "settle_draft", counting)
    return lags


def silent():
    return Oracle(lambda _: [], lambda _: [])


def knowing(outputs, vocab_size):
    """An oracle for the requests that gave `outputs`, sent again. Every fifth guess is wrong."""
    wrong = itertools.cycle([0, 0, 0, 0, 1])

    def answer(sequence):
        output = outputs[sequence.request_state.arrival % len(outputs)]
        return output.outputs[sequence.index].token_ids

    return Oracle(answer, lambda guesses: [(t + next(wrong)) % vocab_size for t in guesses])


def what_was_said(outputs):
    return [(output.prompt_logprobs, output.outputs) for output in outputs]
