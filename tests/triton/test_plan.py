"""Whatever the step, each query meets each of its keys once, in arrays that fit the bucket."""

import numpy as np
import pytest

from ferrule.backend import Layout, Shape
from ferrule.backend.layout import chunk_layout
from ferrule_cuda._gpu.plan import Planner

BLOCK_SIZE = 16


def random_layout(random):
    num_seqs = random.choice([1, 3, 20, 70, 300])
    query_lens = np.where(random.random(num_seqs) < 0.03, random.integers(1, 400, num_seqs), 1)
    families = random.integers(random.choice([1, 3, 12, 50, 200]), size=num_seqs)
    families = np.sort(families) if random.integers(2) else families
    num_shared = random.integers(random.choice([0, 12]), 70, families.max() + 1)[families]
    pasts = num_shared * BLOCK_SIZE + random.integers(random.choice([1, 40, 900]), size=num_seqs)
    seq_lens = (pasts + query_lens).astype(np.int32)
    width = -(-seq_lens.max() // BLOCK_SIZE)
    own = np.arange(num_seqs * width).reshape(num_seqs, width)
    shared = own.size + families[:, None] * width + np.arange(width)
    tables = 1 + np.where(np.arange(width) < num_shared[:, None], shared, own)
    system_prompt = slice(min(random.choice([0, 3, 12]), num_shared.min()))
    tables[:, system_prompt] = tables[0, system_prompt]
    positions = np.concatenate([np.arange(*ends) for ends in zip(pasts, seq_lens, strict=True)])
    spare = random.integers(2) * 9
    return Layout(
        bucket=Shape(len(positions) + spare, num_seqs + spare, query_lens.max(), width, own.size),
        block_size=BLOCK_SIZE,
        query_starts=np.cumsum([0, *query_lens], dtype=np.int32),
        seq_lens=seq_lens,
        positions=positions.astype(np.int32),
        slots=np.zeros((1, len(positions)), np.int32),
        block_tables=tables[None].astype(np.int32),
    )


def random_drafts(random):
    size = random.choice([16, 32])
    query_lens = random.integers(1, random.choice([3, 5, size + 1]), size)
    query_lens = query_lens[query_lens.cumsum() <= max(random.integers(size + 1), query_lens[0])]
    starts = random.integers(random.choice([9, 300, 9000]), size=len(query_lens))
    width = -(-(starts + query_lens).max() // BLOCK_SIZE)
    tables = 1 + np.arange(len(starts) * width).reshape(1, -1, width)
    arrays = (x.astype(np.int32) for x in (starts, starts + query_lens, tables))
    return chunk_layout(Shape(size, size, size, width, tables.size), BLOCK_SIZE, *arrays)


@pytest.mark.parametrize("spare_tasks", [0, 5, 130])
def test_recalled_tasks_are_those_made_afresh(spare_tasks):
    """Three sequences grow by turns as decodes and as drafts."""
    planner, starts = Planner(spare_tasks=spare_tasks), np.array([1, 50, 700], np.int32)
    for index in range(200):
        stops = starts + np.array([(1, 1, 1), (4, 1, 3)][index % 2], np.int32)
        tables = np.ones((1, 3, -(-stops.max() // BLOCK_SIZE)), np.int32)
        layout = chunk_layout(Shape(16, 16, 16, 99, 999), BLOCK_SIZE, starts, stops, tables)
        recalled, fresh, starts = planner.plan(layout), planner._make_tasks(layout, []), stops
        assert np.array_equal(recalled["lanes"], fresh["lanes"])
        for name, tasks in fresh.items():
            assert sorted(recalled[name].tolist()) == sorted(tasks.tolist())


@pytest.mark.parametrize("make_layout", [random_layout, random_drafts])
@pytest.mark.parametrize(("spare_tasks", "expanded_blocks"), [(0, 0), (5, 0), (130, 250)])
def test_tasks_cover_every_context_once(monkeypatch, spare_tasks, expanded_blocks, make_layout):
    monkeypatch.setattr("ferrule_cuda._gpu.plan._MIN_LONG_CHUNK", 150)
    random = np.random.default_rng(spare_tasks)
    planner = Planner(spare_tasks=spare_tasks, expanded_blocks=expanded_blocks)
    for _ in range(100):
        layout = make_layout(random)
        plan, seqs = planner.plan(layout), np.arange(len(layout.seq_lens)).repeat(layout.query_lens)
        ranges = [[] for _ in seqs]
        tasks = [
            (plan["tables"], *task) for kind in ("wide", "pods", "narrow") for task in plan[kind]
        ]
        tasks += [(plan["long_table"][:, 0], *task) for task in plan["long"]]
        for tables, first, num_lanes, table, start, stop, part in tasks:
            for lane in range(first, first + num_lanes):
                token, position, first_part = plan["lanes"][lane]
                end = max(min(stop, position + 1), start)
                blocks = slice(start // BLOCK_SIZE, -(-end // BLOCK_SIZE))
                assert position == layout.positions[token]
                assert start % BLOCK_SIZE == 0
                assert start < end or layout.query_lens[seqs[token]] > 1
                assert np.array_equal(
                    tables[table:][blocks], layout.block_tables[0, seqs[token], blocks]
                )
                num_parts = plan["lanes"][lane + 1, 2] - first_part
                assert part < 0 or first_part + part < planner.max_parts(layout.bucket)
                ranges[token].append((start, end, part, max(num_parts, 0)))
        for position, pieces in zip(layout.positions, ranges, strict=True):
            starts, ends, parts, counts = zip(*sorted(pieces), strict=True)
            assert (*np.minimum(starts, position + 1), position + 1) == (
                0,
                *np.minimum(ends, position + 1),
            )
            assert parts == (tuple(range(counts[0])) or (-1,))


def test_the_samples_of_a_prompt_read_it_together():
    prompts, num_seqs, width = np.arange(30).repeat(6), 180, 12
    own = 1 + np.arange(num_seqs * width).reshape(num_seqs, width)
    tables = np.where(np.arange(width) < 10, own[prompts], own)[None].astype(np.int32)
    starts = np.full(num_seqs, 11 * BLOCK_SIZE, np.int32)
    layout = chunk_layout(
        Shape(256, 256, 1, width, own.size), BLOCK_SIZE, starts, starts + 1, tables
    )
    plan = Planner(spare_tasks=5).plan(layout)
    pods, narrow = plan["pods"][:60], plan["narrow"][:num_seqs]
    assert pods[:, 1].tolist() == [4, 2] * 30
    assert (pods[:, 3:5] == (0, 10 * BLOCK_SIZE)).all()
    assert (narrow[:, 3] == 10 * BLOCK_SIZE).all()


def test_a_drafts_long_context_is_spread_over_the_chip():
    starts, tables = np.array([8000], np.int32), np.arange(1, 502, dtype=np.int32)[None, None]
    layout = chunk_layout(Shape(16, 16, 16, 501, 501), BLOCK_SIZE, starts, starts + 4, tables)
    wide = Planner(spare_tasks=33).plan(layout)["wide"]
    assert (wide[:, 4] - wide[:, 3]).max() <= 256
