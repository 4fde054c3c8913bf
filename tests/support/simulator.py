"""A worker with no model, which checks every step that the engine gives it.

A cache slot holds a digest of all tokens up to its own, and the next token is a function of it.
So a request gets the tokens of `expected_tokens` only if each read found the right blocks.
A slot of recurrent state holds the digest of its sequence's last token. A drafter's hidden state
is a digest too, and its cache is a token ahead of the model's. Where slots lie over blocks, a write
to either spoils the other.
"""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from ferrule.backend import NO_STATE, SPARE_BLOCK, Buckets, StepLimits
from ferrule.backend.layout import chunk_layout
from ferrule.worker.protocol import LogprobArrays, StepResult, WorkerInfo

VOCAB_SIZE = 12
_STATE_BYTES = -2  # in a block that a slot was written over


def make_info(
    *, block_size=4, num_blocks=64, max_model_len=64, max_num_seqs=8, budget=32, **overrides
):
    limits = StepLimits(
        max_num_tokens=budget,
        max_num_seqs=min(max_num_seqs, budget),
        max_seq_blocks=-(-max_model_len // block_size),
    )
    defaults = {
        "windows": (None,),
        "buckets": Buckets(eager=True),
        "overlap": 1,
        "takes_images": True,
    }
    return WorkerInfo(
        device="simulator",
        dtype="float32",
        vocab_size=VOCAB_SIZE,
        max_model_len=max_model_len,
        max_num_seqs=limits.max_num_seqs,
        max_logprobs=1,
        block_size=block_size,
        num_blocks=num_blocks,
        limits=limits,
        **defaults | overrides,
    )


def digests(token_ids, *, is_long=False):
    chain = [int(is_long)]
    for token_id in token_ids:
        chain.append(_extend(chain[-1], token_id))
    return chain[1:]


def state(request, token_ids, rope_switch=None):
    """The digests of a sequence that begins with the request's prompt."""
    seen = list(token_ids)
    for image in request.images:
        for row, position in enumerate(image.positions):
            seen[position] = _pixel(image, row)
    return digests(seen, is_long=len(seen) > (rope_switch or len(seen)))


def _pixel(image, row):
    return (image.pixels[0] + row) % VOCAB_SIZE


@lru_cache(256)
def expected_tokens(request, index, max_len, rope_switch=None):
    """What one sample must come to, worked out with no cache, batch or scheduler."""
    output = []
    while len(request.prompt_ids) + len(output) < max_len:
        allowed = set(request.allowed_token_ids or range(VOCAB_SIZE))
        if len(output) < request.min_tokens:
            allowed -= request.stop_token_ids
        for *lead, last in request.bad_words:
            if output[len(output) - len(lead) :] == lead:
                allowed.discard(last)
        digest = state(request, [*request.prompt_ids, *output], rope_switch)[-1]
        history = _history(request.settings, request.prompt_ids, output)
        output.append(_draw(digest, request.seed + index + (history or 0), allowed))
        if output[-1] in request.stop_token_ids:
            break
    return output


def run_and_check(engine, requests):
    """Runs them to their ends. Each must get its `expected_tokens`."""
    outputs = {each.request_id: [] for each in requests}
    for each in requests:
        engine.add(each)
    while engine.has_unfinished:
        for update in engine.step():
            outputs[update.request_id] += update.token_ids
    for each in requests:
        assert outputs[each.request_id] == expected_tokens(each, 0, engine.check(each))


def _extend(digest, token_id):
    return (digest * 1_000_003 + int(token_id) + 1) % 16_777_213  # exact in float32


def _history(settings, prompt_ids, output_ids):
    """With penalties, a number that a draw depends on, and that each output token adds to."""
    if settings.has_penalties:
        return int(sum(set(prompt_ids)) + sum(output_ids) + len(output_ids))
    return None


def _draw(digest, seed, allowed):
    return sorted(allowed)[hash((digest, seed)) % len(allowed)] if allowed else -1


class Simulator:
    def __init__(self, info):
        self.info = info
        self.steps = []
        self._deferred, self._kept, self._guesses = None, {}, {}
        self.before_step = lambda step: None
        self.after_accept = lambda row, lag: None
        self.guesses_wrongly = lambda digest: digest % 4 == 0
        self.after_handover = lambda handover: None
        self._verified, self._lags = {}, {}
        self._cache = np.full((info.num_pool_blocks + 1) * info.block_size, -1)
        self._host = np.full((info.num_host_pages, info.block_size), -1)
        self._ahead, self._host_ahead, self._hidden = self._cache.copy(), self._host.copy(), {}
        self._states = np.full(info.max_state_slots + 1, -1)
        self._host_states = np.full(info.num_host_snapshots, -1)
        self._seeds, self._allowed, self._last, self._histories = {}, {}, {}, {}

    def num_late_compilations(self):
        return 0

    def close(self):
        pass

    def execute(self, step):
        if step.graph == "handover":
            return self._hand_over(step)
        if step.graph == "accept":
            return self._accept(step)
        if step.graph == "replay":
            return self._replay(step)
        if step.graph == "draft_head":
            return self._guess(step)
        return self.defer(step)(step.biases)

    def _hand_over(self, step):
        assert self._deferred is None
        assert not step.copies_beside
        self._copy(step)
        sources, targets, cleared = step.handover
        assert len({*sources, *targets}) == 2 * len(sources)
        self._write_blocks(targets)
        for cache in self._cache, self._ahead:
            blocks = cache.reshape(-1, self.info.block_size)
            blocks[targets], blocks[cleared] = blocks[sources], 0
        self._write_blocks(cleared)
        self.after_handover(step.handover)

    def _write_blocks(self, blocks):
        if run_len := self.info.blocks_per_slot:
            assert _STATE_BYTES not in self._cache.reshape(-1, self.info.block_size)[blocks]
            slots = (blocks - 1) // run_len
            assert (slots > 0).all()
            self._states[slots[slots < len(self._states)]] = -1

    def _write_slots(self, slots):
        size, run_len = self.info.block_size, self.info.blocks_per_slot
        for slot in slots:
            run = slice((1 + slot * run_len) * size, (1 + (slot + 1) * run_len) * size)
            self._cache[run] = self._ahead[run] = _STATE_BYTES

    def _check_owners(self, step):
        """Neither a step nor the copies beside it use the same memory in both ways."""
        if not (run_len := self.info.blocks_per_slot) or step.state_slots is None:
            return
        layout, used = step.layout, {True: [step.state_slots]}
        starts = np.arange(layout.block_tables.shape[2]) * self.info.block_size
        used[False] = [layout.block_tables[:, starts < layout.seq_lens[:, None]]]
        for copies in step.copies_before + step.copies_beside:
            used[copies.of_states].append(copies.blocks)
        blocks, slots = (np.concatenate(used[kind], axis=None) for kind in (False, True))
        assert not np.isin((blocks[blocks != SPARE_BLOCK] - 1) // run_len, slots).any()

    def _accept(self, step):
        assert self.info.overlaps_drafts
        kept = []
        for rows in np.split(step.source_rows, step.layout.query_starts[1:-1]):
            rows, count = rows.tolist(), 1
            while count < len(rows) and self._last[rows[count - 1]] == self._verified[rows[count]]:
                count += 1
            kept.append(rows[:count])
            for each in self._last, self._hidden:
                each[rows[0]] = each[rows[count - 1]]
            self._lags[rows[0]] = len(rows) - count
            self.after_accept(rows[0], len(rows) - count)
        if self.info.num_state_slots:
            self._replay(step, kept)

    def _as_it_runs(self, step):
        """With each sequence where its last draft has really left it."""
        if not step.lags:
            return step
        lags = np.array([most and self._lags[row] for row, most in zip(*step.lags, strict=True)])
        assert (lags <= step.lags.most).all()
        old, stops = step.layout, step.layout.seq_lens - lags
        tables = old.block_tables
        layout = chunk_layout(old.bucket, old.block_size, stops - old.query_lens, stops, tables)
        rotary_rows = step.rotary_rows
        if rotary_rows is not None:
            rotary_rows = rotary_rows - old.positions + layout.positions
        return replace(step, layout=layout, rotary_rows=rotary_rows)

    def _guess(self, step):
        """It knows no bias and no history, and is wrong about one token in four besides."""
        self._check_shape(step)
        step = self._as_it_runs(step)
        self._copy(step)
        digests = [self._hidden[row] for row in step.source_rows.tolist()]
        guesses = [
            (_draw(digest, self._seeds[row], range(VOCAB_SIZE)) + self.guesses_wrongly(digest))
            % VOCAB_SIZE
            for row, digest in zip(step.sample_rows.tolist(), digests, strict=True)
        ]
        self._guesses.update(zip(step.kept_rows.tolist(), guesses, strict=True))
        self._last |= self._guesses
        self._run_drafter(step, digests, step.kept_rows)
        return lambda: StepResult(np.array(guesses, np.int32), None)

    def _run_drafter(self, step, digests, kept_rows):
        if step.next_token_ids is None:
            return
        layout, size, window = step.layout, self.info.block_size, self.info.windows[0]
        next_ids = [t if t >= 0 else self._last[~t] for t in step.next_token_ids.tolist()]
        self._write_blocks(layout.slots[0] // size)
        self._ahead[layout.slots[0]] = hidden = list(map(_extend, digests, next_ids))
        for seq, past in enumerate(layout.seq_lens - layout.query_lens):
            at = np.arange(max(past + 1 - window, 0) if window else 0, past + 1)
            chain = self._ahead[layout.block_tables[0, seq, at // size] * size + at % size]
            implied_ids = (chain[1:] - chain[:-1] * 1_000_003 - 1) % 16_777_213
            assert (implied_ids < VOCAB_SIZE).all(), "the drafter's context is not one sequence's"
        for row, token in zip(kept_rows.tolist(), step.logit_indices, strict=False):
            self._hidden[row] = hidden[token] if step.prepares_guess else None

    def _replay(self, step, chunks=None):
        assert step.layout.query_lens.max() <= step.layout.bucket.max_query_len
        assert self._deferred is None
        self._copy(step)
        assert step.layout.bucket.num_tokens >= len(step.source_rows)
        chunks = chunks or np.split(step.source_rows, step.layout.query_starts[1:-1])
        for seq, ((read, write), rows) in enumerate(zip(step.state_slots, chunks, strict=True)):
            assert write not in np.delete(step.state_slots, seq, axis=0)
            digest = self._states[read]
            for row in rows:
                digest = _extend(digest, self._kept[row])
            self._states[write] = digest
            self._write_slots([write])

    def defer(self, step):
        self._check_shape(step)
        self._deferred = step = self._as_it_runs(step)  # Ctrl-C may leave the last unsampled
        self.before_step(step)
        self.steps.append(step)
        self._copy(step)
        for admission in step.admissions:
            self._seeds[admission.row] = admission.seed
            self._histories[admission.row] = _history(admission.settings, *admission[-2:])
            self._allowed[admission.row] = set(range(VOCAB_SIZE))
            self._last.pop(admission.row, None)
        self._last, self._verified, self._guesses = self._last | self._guesses, self._guesses, {}
        return partial(self._release, step, self._forward(step))

    def _release(self, step, digests, biases):
        states = np.array(digests)[step.logit_indices]
        assert step is self._deferred, "a later step has overwritten its logits"
        self._deferred = None
        for row, mask, *_ in biases:
            self._allowed[row] = set(np.unpackbits(mask, bitorder="little").nonzero()[0].tolist())
        token_ids = []
        for row, digest in zip(step.sample_rows.tolist(), states.tolist(), strict=False):
            history = self._histories[row]
            token_ids.append(_draw(digest, self._seeds[row] + (history or 0), self._allowed[row]))
            self._last[row] = max(token_ids[-1], 0)
            if history is not None:
                self._histories[row] += self._last[row] + 1
        assert len(set(step.sample_rows.tolist())) == len(step.sample_rows)
        assert step.sample_rows.max(initial=0) < self.info.limits.max_num_seqs
        self._run_drafter(step, digests, step.sample_rows)
        token_ids = np.array([*token_ids, *step.targets], np.int32)
        logprobs = states.astype(np.float32)
        arrays = LogprobArrays(logprobs, token_ids, token_ids[:, None], logprobs[:, None])
        return lambda: StepResult(token_ids, arrays)

    def _copy(self, step):
        layout, size = step.layout, self.info.block_size
        self._check_owners(step)
        tiers = (self._cache.reshape(-1, size), self._host), (self._states, self._host_states)
        for is_load, block_ids, pages, of_states in step.copies_before + step.copies_beside:
            device, host = tiers[of_states]
            assert len({*(block_ids if is_load else pages).tolist()}) == len(pages)
            if is_load:
                (self._write_slots if of_states else self._write_blocks)(block_ids)
                device[block_ids] = host[pages]
            else:
                host[pages] = device[block_ids]
            if not of_states and is_load:
                self._ahead.reshape(-1, size)[block_ids] = self._host_ahead[pages]
            elif not of_states:
                self._host_ahead[pages] = self._ahead.reshape(-1, size)[block_ids]
        is_read = np.arange(layout.block_tables.shape[2]) * size < layout.seq_lens[:, None]
        for is_load, block_ids, _, of_states in step.copies_beside:
            if of_states:
                used = step.state_slots if is_load else step.state_slots[:, 1]
            else:
                used = layout.block_tables[:, is_read] if is_load else layout.slots // size
            assert not np.isin(block_ids, used).any()

    def _forward(self, step):
        layout, size, states = step.layout, self.info.block_size, []
        token_ids = [t if t >= 0 else self._last[~t] for t in step.token_ids.tolist()]
        assert self.info.num_stages == 1 or (step.token_ids >= 0).all()
        self._write_blocks(layout.slots // size)
        for image, first_row, tokens in step.images:
            for row, token in enumerate(tokens, first_row):
                token_ids[token] = _pixel(image, row)
        for row, token in zip(step.sample_rows.tolist(), step.logit_indices, strict=False):
            self._kept[row] = token_ids[token]
        for seq, seq_len in enumerate(layout.seq_lens):
            start, stop = layout.query_starts[seq : seq + 2]
            past, at = seq_len - (stop - start), np.arange(seq_len)
            slots = layout.block_tables[:, seq, at // size] * size + at % size
            assert (slots[:, past:] == layout.slots[:, start:stop]).all()
            assert (layout.positions[start:stop] == at[past:]).all()

            root = int(step.rotary_rows is not None and step.rotary_rows[start] != past)
            digests = set()
            for own, window in zip(slots, self.info.windows, strict=True):
                first = max(past + 1 - window, 0) if window else 0
                assert (own[first:] // size != SPARE_BLOCK).all()
                chain = np.append([root][: not first], self._cache[own[first:past]]).astype(int)
                implied_ids = (chain[1:] - chain[:-1] * 1_000_003 - 1) % 16_777_213
                assert (implied_ids < VOCAB_SIZE).all(), "the context is not one sequence's"
                digests.add(int(chain[-1]))
            if self.info.num_state_slots:
                read, write = step.state_slots[seq]
                assert (read == NO_STATE) == (past == 0)
                assert write > 0 or (self.info.drops_trials and stop - start > 1)
                assert not write or write not in np.delete(step.state_slots, seq, axis=0)
                digests.add(root if read == NO_STATE else int(self._states[read]))
            (digest,) = digests  # the groups agree, and so does the state
            for token in range(start, stop):
                digest = _extend(digest, token_ids[token])
                self._cache[layout.slots[:, token]] = digest
                states.append(digest)
            if self.info.num_state_slots and write:
                self._states[write] = digest
                self._write_slots([write])
        return states

    def _check_shape(self, step):
        layout, info = step.layout, self.info
        blocks = -(-layout.seq_lens // info.block_size)
        num_seqs = max(len(blocks), len(step.logit_indices))
        shape = len(step.token_ids), num_seqs, max(layout.query_lens), max(blocks), sum(blocks)
        assert min(layout.query_lens) >= 1
        assert layout.bucket.covers(shape)
        assert layout.bucket in info.buckets.shapes or info.buckets.eager
        assert layout.bucket.num_tokens <= info.limits.max_num_tokens
        assert layout.bucket.num_seqs <= info.limits.max_num_seqs
        assert layout.block_tables.shape[2] <= layout.bucket.max_seq_blocks
        if max(layout.query_lens) == 1:
            for seq, block in enumerate(layout.slots[0] // info.block_size):
                others = np.delete(layout.block_tables[0], seq, axis=0)
                assert block not in others, "a decode reads what another writes in the same step"
