"""Cutting a step's attention into tasks, on the host.

A *lane* is one query token: (token, position, first part). The decodes' lanes come first, with
those that share a prefix side by side. A *task* is a run of lanes against a range of one block
table: (first lane, lanes, table, first key, end key, part). A lane whose context is spread over
several tasks gets a part from each, and they are merged afterwards; part -1 is the whole answer.

*Narrow* tasks have one lane, and are bound by memory. *Wide* tasks have many, and are bound by
arithmetic: a piece of a prompt, or decodes against the prefix that they share. *Pods* are a few
neighbouring decodes against what only they share, such as the samples of one prompt. They fill the
rows that a narrow task's tile leaves empty. *Long* tasks are the wide ones of a long piece of a
prompt under latent attention, for which it pays to expand the latents into each head's keys and
values. They have a table of their own, which lists just the blocks to expand.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ferrule.backend import SPARE_BLOCK, Layout, Plan, Shape, padded

from .chip import cdiv

CROWD = 128
"""With more decodes than this, attention has programs enough for each to be small."""
MAX_CAPTURED_TOKENS = 1024
"""A longer step outlasts its own launches, so it has no graph to hold its temporaries."""
WIDE_LANES, POD_LANES = 128, 4
_WHOLE = -1
_MIN_PART_KEYS = 64  # with fewer, merging the parts costs more than they save
_PART_UNIT = 128  # keys, in a shared prefix; a multiple of every block size

# Below these a wide task does not pay: the readers of a prefix meet in the L2 cache anyway.
_MIN_SHARERS = 16
_MIN_SHARED_KEYS = 128
# A prefix with few readers is cut into parts too, until they stand for about this many lanes.
_BUSY_LANES = 512
# In a step of so few tokens, such as drafts, whole contexts would leave most of the chip idle.
_FEW_TOKENS = 32

_MAX_RECENT_PLANS = 64
_MIN_LONG_CHUNK = 512  # expanding a latent costs what some 400 queries save on it

Array = NDArray[Any]
_NO_TASKS = np.empty((0, 6), np.int32)


class _Prefix(NamedTuple):
    seqs: Array
    num_keys: int


@dataclass(frozen=True, kw_only=True)
class Planner:
    spare_tasks: int
    """How many more narrow tasks than decodes a step may have. With 0, no context is cut."""
    expanded_blocks: int = 0
    """How many blocks of latents there is room to expand."""
    has_one_group: bool = True
    """Of caches. With several, sequences that share a prefix need not share each group's blocks."""
    _recent: dict[Hashable, Plan] = field(default_factory=dict, init=False, compare=False)

    def max_wide_tasks(self, bucket: Shape) -> int:
        num_chunks = min(bucket.num_seqs, bucket.num_tokens // 2) * (bucket.max_query_len > 1)
        for_prompts = num_chunks and num_chunks + bucket.num_tokens // WIDE_LANES
        return for_prompts + self._spare_chunk_tasks(bucket) + self._max_prefix_tasks(bucket)

    def max_parts(self, bucket: Shape) -> int:
        shared = max(bucket.num_seqs, _BUSY_LANES) + POD_LANES * self._max_pod_tasks(bucket)
        return bucket.num_seqs + self.spare_tasks + shared

    def plan(self, layout: Layout) -> Plan:
        bucket, prefixes = layout.bucket, self._prefixes(layout)
        is_small = bucket.num_tokens <= _FEW_TOKENS and not prefixes
        return {
            "slots": padded(layout.slots, len(layout.slots), bucket.num_tokens, fill=SPARE_BLOCK),
            **(self._recall_tasks(layout) if is_small else self._make_tasks(layout, prefixes)),
            # The groups alternate, so that an entry's place does not depend on the table's size.
            "tables": layout.block_tables.transpose(1, 2, 0).reshape(-1),
        }

    def _recall_tasks(self, layout: Layout) -> Plan:
        """Until a context grows into another part, its tasks differ only in where they end."""
        unit, width = max(_MIN_PART_KEYS, layout.block_size), layout.block_tables.shape[2]
        rounded = cdiv(layout.seq_lens, unit) * unit
        key = layout.bucket, layout.query_starts.tobytes(), rounded.tobytes(), width
        if key not in self._recent:
            if len(self._recent) == _MAX_RECENT_PLANS:
                self._recent.clear()
            self._recent[key] = self._make_tasks(replace(layout, seq_lens=rounded), [])
        plan = dict(self._recent[key])
        plan["lanes"] = plan["lanes"].copy()
        lanes = plan["lanes"][: len(layout.positions)]
        lanes[:, 1] = layout.positions[lanes[:, 0]]
        for name in "narrow", "wide":
            if len(plan[name]):
                tasks = plan[name] = plan[name].copy()
                tasks[:, 4] = np.minimum(tasks[:, 4], layout.seq_lens[tasks[:, 2] // width])
        return plan

    def _make_tasks(self, layout: Layout, prefixes: list[_Prefix]) -> Plan:
        """With their lanes."""
        bucket, query_lens, seq_lens = layout.bucket, layout.query_lens, layout.seq_lens
        num_groups, _, width = layout.block_tables.shape
        is_lone = query_lens == 1
        for prefix in prefixes:
            is_lone[prefix.seqs] = False
        decodes = np.concatenate([*(prefix.seqs for prefix in prefixes), np.flatnonzero(is_lone)])
        chunks = np.flatnonzero(query_lens > 1)

        wide, num_shared_keys, num_shared_parts = self._share(prefixes, len(decodes), layout)
        pods = self._gather_pods(decodes, num_shared_keys, num_shared_parts, layout)
        owners, ordinals, starts, stops, num_own = self._cut(
            num_shared_keys, seq_lens[decodes], layout.block_size
        )
        num_parts = num_shared_parts + num_own
        num_parts[num_parts == 1] = 0
        parts = np.where(num_parts[owners], num_shared_parts[owners] + ordinals, _WHOLE)
        narrow = _tasks(owners, 1, decodes[owners] * width, starts, stops, parts)
        narrow = narrow[np.argsort(starts - stops, kind="stable")]  # the short ones fill the end

        tokens = layout.query_starts[decodes]
        long, long_table = _NO_TASKS, np.empty((0, num_groups), np.int32)
        if len(chunks):
            tokens = np.concatenate((tokens, np.flatnonzero((query_lens > 1).repeat(query_lens))))
            # Only the first `num_seqs` lanes are merged, and prefixes take the same room for parts.
            if self._spare_chunk_tasks(bucket) and len(tokens) <= bucket.num_seqs and not prefixes:
                tasks, lanes_parts = self._cut_chunks(chunks, len(decodes), layout)
                wide, num_parts = [tasks], np.concatenate((num_parts, lanes_parts))
            else:
                tasks = _prompt_tasks(chunks, len(decodes), layout)
                if self._room_to_expand(bucket):
                    tasks, long, long_table = self._set_apart_long(tasks, layout)
                wide.append(tasks)
        lanes = np.zeros((max(bucket.num_tokens, bucket.num_seqs) + 1, 3), np.int32)
        lanes[: len(tokens), 0], lanes[: len(tokens), 1] = tokens, layout.positions[tokens]
        lanes[1 : len(num_parts) + 1, 2] = num_parts.cumsum()

        return {
            "lanes": lanes,
            "narrow": padded(narrow, bucket.num_seqs + self.spare_tasks, 6),
            "pods": padded(pods, self._max_pod_tasks(bucket), 6),
            "wide": padded(np.concatenate([_NO_TASKS, *wide]), self.max_wide_tasks(bucket), 6),
            "long": padded(long, self._max_long_tasks(bucket), 6),
            "long_table": padded(long_table, self._room_to_expand(bucket), num_groups),
        }

    def _room_to_expand(self, bucket: Shape) -> int:
        may_be_long = (
            bucket.num_tokens > MAX_CAPTURED_TOKENS and bucket.max_query_len >= _MIN_LONG_CHUNK
        )
        return self.expanded_blocks * may_be_long

    def _set_apart_long(self, tasks: Array, layout: Layout) -> tuple[Array, Array, Array]:
        """The other tasks, the long ones, and their table. The longest pieces get room first."""
        tables, num_blocks = layout.block_tables, cdiv(layout.seq_lens, layout.block_size)
        starts, rows, used = np.full(len(num_blocks), -1), [tables[:, 0, :0].T], 0
        for seq in np.argsort(-layout.query_lens, kind="stable"):
            if layout.query_lens[seq] < _MIN_LONG_CHUNK:
                break
            if used + num_blocks[seq] <= self.expanded_blocks:
                rows.append(tables[:, seq, : num_blocks[seq]].T)
                starts[seq], used = used, used + num_blocks[seq]
        own_starts = starts[tasks[:, 2] // tables.shape[2]]
        long = tasks[own_starts >= 0]
        long[:, 2] = own_starts[own_starts >= 0]
        return tasks[own_starts < 0], long, np.concatenate(rows)

    def _max_long_tasks(self, bucket: Shape) -> int:
        most = bucket.num_tokens // _MIN_LONG_CHUNK + bucket.num_tokens // WIDE_LANES
        return most if self._room_to_expand(bucket) else 0

    def _max_prefix_tasks(self, bucket: Shape) -> int:
        """A task that is not used still costs a program for each tile of the step's lanes."""
        may_share = self.spare_tasks and self.has_one_group and bucket.num_seqs >= _MIN_SHARERS
        return max(4 + bucket.num_seqs // 32, _BUSY_LANES // bucket.num_tokens) if may_share else 0

    def _spare_chunk_tasks(self, bucket: Shape) -> int:
        has_few = bucket.max_query_len > 1 and bucket.num_tokens <= _FEW_TOKENS
        return min(self.spare_tasks, _BUSY_LANES // bucket.max_query_len) * has_few

    def _max_pod_tasks(self, bucket: Shape) -> int:
        has_pods = self.spare_tasks and self.has_one_group and bucket.num_seqs > CROWD
        return bucket.num_seqs // POD_LANES + self.spare_tasks if has_pods else 0

    def _prefixes(self, layout: Layout) -> list[_Prefix]:
        """Those that save the most reading, as far as the bucket has tasks for them."""
        room = self._max_prefix_tasks(layout.bucket)
        if not room:
            return []
        first_blocks = np.sort(layout.block_tables[0, :, 0])
        if not (first_blocks[_MIN_SHARERS - 1 :] == first_blocks[: 1 - _MIN_SHARERS]).any():
            return []
        is_decode, chosen = layout.query_lens == 1, []
        found = [
            _Prefix(seqs[is_decode[seqs]], num_blocks * layout.block_size)
            for seqs, num_blocks in layout.shared_prefixes()
        ]
        for prefix in sorted(found, key=lambda p: -len(p.seqs) * p.num_keys):
            num_tasks = cdiv(len(prefix.seqs), WIDE_LANES)
            is_worthy = len(prefix.seqs) >= _MIN_SHARERS and prefix.num_keys >= _MIN_SHARED_KEYS
            if is_worthy and num_tasks <= room:
                chosen.append(prefix)
                room -= num_tasks
        return chosen

    def _share(
        self, prefixes: list[_Prefix], num_decodes: int, layout: Layout
    ) -> tuple[list[Array], Array, Array]:
        """The prefixes' tasks, and for each decode the keys and the parts that they cover."""
        tasks, lane = [], 0
        num_keys, num_parts = np.zeros((2, num_decodes), np.int32)
        if prefixes:
            sizes = [len(prefix.seqs) for prefix in prefixes]
            room = self._max_prefix_tasks(layout.bucket) // sum(cdiv(n, WIDE_LANES) for n in sizes)
            most = max(min(room, _BUSY_LANES // sum(sizes)), 1)
        for seqs, length in prefixes:
            part_len, end = cdiv(length, most * _PART_UNIT) * _PART_UNIT, lane + len(seqs)
            table = seqs[0] * layout.block_tables.shape[2]
            rows = [
                (first, min(end - first, WIDE_LANES), table, key, min(key + part_len, length), part)
                for first in range(lane, end, WIDE_LANES)
                for part, key in enumerate(range(0, length, part_len))
            ]
            tasks.append(np.array(rows, np.int32))
            num_keys[lane:end], num_parts[lane:end] = length, cdiv(length, part_len)
            lane = end
        return tasks, num_keys, num_parts

    def _gather_pods(
        self, decodes: Array, num_keys: Array, num_parts: Array, layout: Layout
    ) -> Array:
        """Their tasks. The keys and the parts that they cover are added to each decode's."""
        room = self._max_pod_tasks(layout.bucket) - self.spare_tasks
        if room <= 0:
            return _NO_TASKS
        in_common = _keys_in_common(decodes, num_keys + _MIN_SHARED_KEYS, layout)
        in_common[1:] *= (np.diff(num_keys) == 0) & (np.diff(num_parts) == 0)
        if not in_common.any():
            return _NO_TASKS
        lanes = np.arange(len(decodes))
        is_first = (lanes - np.maximum.accumulate(lanes * (in_common == 0))) % POD_LANES == 0
        firsts = np.flatnonzero(is_first)
        sizes = np.diff(firsts, append=len(lanes))
        ends = np.minimum.reduceat(np.where(is_first, in_common.max(), in_common), firsts)
        firsts, sizes, ends = (x[sizes > 1][:room] for x in (firsts, sizes, ends))

        pods, ordinals, starts, stops, counts = self._cut(num_keys[firsts], ends, layout.block_size)
        heads = firsts[pods]
        tables = decodes[heads] * layout.block_tables.shape[2]
        tasks = _tasks(heads, sizes[pods], tables, starts, stops, num_parts[heads] + ordinals)
        pods, places = _spread(sizes)
        num_keys[firsts[pods] + places] = ends[pods]
        num_parts[firsts[pods] + places] += counts[pods]
        return tasks

    def _cut_chunks(self, chunks: Array, first_lane: int, layout: Layout) -> tuple[Array, Array]:
        """The tasks of a few short chunks, and each of their lanes' number of parts."""
        lens, seq_lens = layout.query_lens[chunks], layout.seq_lens[chunks]
        owners, ordinals, starts, stops, counts = self._cut(
            0 * seq_lens, seq_lens, layout.block_size, self._spare_chunk_tasks(layout.bucket)
        )
        counts[counts == 1] = 0
        firsts, tables = first_lane + lens.cumsum() - lens, chunks * layout.block_tables.shape[2]
        parts = np.where(counts[owners], ordinals, _WHOLE)
        tasks = _tasks(firsts[owners], lens[owners], tables[owners], starts, stops, parts)
        return tasks, counts.repeat(lens)

    def _cut(
        self, starts: Array, stops: Array, block_size: int, num_parts: int = 0
    ) -> tuple[Array, Array, Array, Array, Array]:
        """Cut ranges of keys into parts of about one length, so that few still fill the chip.

        There are about `num_parts`, by default the spare tasks, and at most one more a range.
        Returns each part's range, ordinal, first key and end key, and each range's number of parts.
        """
        unit = max(_MIN_PART_KEYS, block_size)
        num_units = cdiv(stops - starts, unit)
        total = max(int(num_units.sum()), 1)
        counts = cdiv(num_units, cdiv(total, num_parts or self.spare_tasks or 1))
        owners, ordinals = _spread(counts)
        units, count, start = num_units[owners], counts[owners], starts[owners]
        firsts = start + ordinals * units // count * unit
        ends = np.minimum(start + (ordinals + 1) * units // count * unit, stops[owners])
        return owners, ordinals, firsts, ends, counts


def _keys_in_common(decodes: Array, least: Array, layout: Layout) -> Array:
    """Those in the past blocks that each decode shares with the one before, or 0 below `least`."""
    table, size = layout.block_tables[0], layout.block_size
    pasts = (layout.seq_lens[decodes] - 1) // size
    probes = table[decodes, np.minimum(least // size - 1, pasts)]
    lanes = 1 + np.flatnonzero(probes[1:] == probes[:-1])
    num_blocks = (table[decodes[lanes]] != table[decodes[lanes - 1]]).argmax(1)
    num_keys = np.zeros(len(decodes), np.int32)
    num_keys[lanes] = size * np.minimum(num_blocks, np.minimum(pasts[lanes], pasts[lanes - 1]))
    return num_keys * (num_keys >= least)


def _prompt_tasks(chunks: Array, first_lane: int, layout: Layout) -> Array:
    """One prompt after another, which keeps its keys in L2, and each one's longest task first."""
    lens = layout.query_lens[chunks]
    owners, ordinals = _spread(cdiv(lens, WIDE_LANES))
    seqs, offsets = chunks[owners], ordinals * WIDE_LANES
    firsts = first_lane + (lens.cumsum() - lens)[owners] + offsets
    num_lanes = np.minimum(lens[owners] - offsets, WIDE_LANES)
    tables = seqs * layout.block_tables.shape[2]
    return _tasks(firsts, num_lanes, tables, 0, layout.seq_lens[seqs], _WHOLE)[::-1]


def _spread(counts: Array) -> tuple[Array, Array]:
    """For counts [2, 1]: owners [0, 0, 1] and ordinals [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _tasks(first_lanes: Array, *fields: Array | int) -> Array:
    tasks = np.empty((len(first_lanes), 1 + len(fields)), np.int32)
    for column, values in enumerate((first_lanes, *fields)):
        tasks[:, column] = values
    return tasks
