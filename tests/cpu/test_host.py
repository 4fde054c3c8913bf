import math
import os
import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from ferrule.backend import CacheSpec, Unavailable, cgroups
from ferrule_cpu import host, plugin
from tests.cpu import decoders, parts

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


def fake_process(folder, group, mount, files):
    """`mount` is a mount's root, and its type with its options."""
    root, filesystem = mount
    mount_point = str(folder / "c groups").replace(" ", r"\040")
    files = {f"c groups/{name}": text for name, text in files.items()} | {
        "cgroup": f"7:pids:/other\n{group}\n",
        "mountinfo": f"1 0 8:1 / / rw - ext4  rw\n2 1 0:9 {root} {mount_point} rw - {filesystem}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


def test_v2_limits_of_every_ancestor_bind(tmp_path):
    files = {
        "a/memory.max": 1000,
        "a/memory.current": 700,
        "a/memory.stat": "anon 550\nactive_file 50\ninactive_file 100",
        "a/cpu.max": "250000 100000",
        "a/b/memory.max": "max",
        "a/b/memory.high": 600,
        "a/b/memory.current": 100,
        "a/b/cpu.max": "max 100000",
    }
    process = fake_process(tmp_path, "0::/a/b", ("/", "cgroup2 cgroup2 rw"), files)
    assert cgroups.free_bytes(process) == 450
    assert cgroups.cpu_quota(process) == 2.5
    (process / "c groups/a/b/memory.current").write_text("650")
    assert cgroups.free_bytes(process) == 0


def test_v1_limits_inside_a_container(tmp_path):
    files = {
        "memory.limit_in_bytes": 2**63 - 4096,
        "memory.usage_in_bytes": 900,
        "cpu.cfs_quota_us": 50000,
        "cpu.cfs_period_us": 100000,
        "job/memory.limit_in_bytes": 1000,
        "job/memory.usage_in_bytes": 400,
        "job/memory.stat": "inactive_file 7\ntotal_inactive_file 100",
        "job/cpu.cfs_quota_us": -1,
        "job/cpu.cfs_period_us": 100000,
    }
    mount = ("/docker/1", "cgroup cgroup rw,cpu,memory")
    process = fake_process(tmp_path, "4:cpu,memory:/docker/1/job", mount, files)
    assert cgroups.free_bytes(process) == 700
    assert cgroups.cpu_quota(process) == 0.5


def test_without_cgroups_there_is_no_limit(tmp_path):
    assert cgroups.free_bytes(tmp_path) == cgroups.cpu_quota(tmp_path) == math.inf


def test_the_cache_gets_half_of_what_the_limit_and_the_step_leave(make_backend, monkeypatch):
    monkeypatch.setattr(cgroups, "free_bytes", lambda: 100 * MIB)
    backend, setup = make_backend(), parts.make_setup(groups=decoders.GROUPS)
    backend.lower(decoders.decoder(), setup)
    memory = backend.memory(setup)
    peak = memory.peak_bytes(lambda: pytest.fail("the peak is computed, not measured"))
    assert 1024 * 277 * 4 < peak < 8 * MIB
    assert memory.free_bytes() == 92 * MIB
    assert memory.reserve_bytes() == (92 * MIB - peak) // 2


@linux_only
def test_threads_respect_the_quota_and_the_affinity(monkeypatch):
    monkeypatch.delenv("FERRULE_CPU_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(10_000, 10_006))
    for quota, expected in [(math.inf, 6), (2.5, 2), (0.5, 1)]:
        monkeypatch.setattr(cgroups, "cpu_quota", lambda quota=quota: quota)
        assert host.num_threads() == expected
        assert host.num_threads(num_workers=3) == max(expected // 3, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("FERRULE_CPU_THREADS", "0"), ("FERRULE_CPU_THREADS", "two"), ("FERRULE_CPU_ISA", "mmx")],
)
def test_a_bad_override_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(Unavailable, match=f"{name}='{value}'"):
        plugin.ferrule_backends()[0].probe()


@linux_only
def test_untouched_cache_and_tables_cost_nothing(make_backend):
    backend, setup, process = make_backend(), parts.make_setup(vocab_size=2**20), psutil.Process()
    setup, before = replace(setup, buffers=backend.buffers()), process.memory_info().rss
    cache = backend.attention(setup).allocate(CacheSpec(num_kv_heads=8, head_dim=64), 2**15)
    sampler = backend.sampler(setup)
    cache[0] = 1
    token_ids = np.array([5], np.int32)
    for row in range(6):  # whole rows would take 48 MiB
        sampler.set_bias(row, token_ids, np.ones(1, np.float32), 0.0)
        sampler.set_history(row, token_ids, token_ids)
    assert cache.nbytes == 2048 * MIB
    assert process.memory_info().rss - before < 32 * MIB


@linux_only
def test_idle_threads_sleep_and_close_ends_them(make_backend):
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    def comes_true(condition):
        return any(condition() or time.sleep(0.01) for _ in range(3000))

    decoder, before = decoders.decoder(), thread_ids()
    backend, setup = make_backend(4), parts.make_setup(groups=decoders.GROUPS)
    team = thread_ids() - before
    assert len(team) == 3
    batch = parts.Contexts(backend.attention(setup), 1).advance([40])
    assert torch.isfinite(backend.lower(decoder, setup)(batch)["logits"]).all()

    assert comes_true(lambda: {psutil.Process(i).status() for i in team} == {"sleeping"})
    backend.close()
    assert comes_true(lambda: not team & thread_ids())
