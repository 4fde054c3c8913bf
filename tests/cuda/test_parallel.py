"""Ranks on one card: which device each takes, its collectives, and the sharded kernels."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from ferrule.backend import Backend, Options, Placement
from ferrule.conformance.target import part_setup
from ferrule_cuda._gpu.memory import DeviceMemory
from ferrule_cuda._gpu.parallel import DeviceBinding, DeviceCollectives, HostCollectives

GLOO = {"process_group": "gloo"}


def binding(num_devices, backend_options=None, **placement):
    gpu = Mock(["device_count", "set_device"], device_count=lambda: num_devices)
    options = Options(backend_options=backend_options or {}, placement=Placement(**placement))
    return DeviceBinding(options, gpu, "nccl", "CUDA_VISIBLE_DEVICES"), gpu.set_device


def setup_on(device, **options):
    backend = Backend(Options(**options))
    backend.device = torch.device(device)
    return part_setup(backend)


def test_a_worker_binds_its_own_card_or_keeps_the_current_one():
    binding(4, device_index=3, num_local_workers=4)[1].assert_called_once_with(3)
    binding(4)[1].assert_not_called()


def test_too_few_cards_and_an_unknown_library_are_named():
    with pytest.raises(ValueError, match=r"needs GPU 2, .* only 2; .*CUDA_VISIBLE_DEVICES.*gloo"):
        binding(2, device_index=2)
    with pytest.raises(ValueError, match="process_group='mpi' must be 'nccl' or 'gloo'"):
        binding(2, {"process_group": "mpi"})


@pytest.mark.parametrize(("index", "card", "num_sharers"), [(0, 0, 2), (1, 1, 1), (2, 0, 2)])
def test_ranks_over_gloo_share_cards_eagerly(monkeypatch, index, card, num_sharers):
    taken, set_device = binding(2, GLOO, device_index=index, num_local_workers=3)
    set_device.assert_called_once_with(card)
    setup = taken.settled(
        setup_on("cpu", memory_utilization=0.5, placement=Placement(tensor_size=3))
    )
    assert setup.options.enforce_eager

    gpu = Mock(mem_get_info=lambda _: (78 * 2**30, 80 * 2**30), memory_reserved=lambda _: 2**30)
    monkeypatch.setattr(torch, "get_device_module", lambda device: gpu)
    free = DeviceMemory(setup, 0, taken.num_sharers).free_bytes()
    assert free == (40 // num_sharers - 1) * 2**30


def exchange(store, rank):
    """One of four ranks, in two stages of two. gloo stands in for the vendor's library."""
    dist.init_process_group("gloo", f"file://{store}", world_size=4, rank=rank)
    stage, tensor_rank = divmod(rank, 2)
    place = Placement(tensor_rank=tensor_rank, tensor_size=2, stage=stage, num_stages=2)
    setup = setup_on("cpu", placement=place)
    for collectives in (DeviceCollectives(setup, "gloo"), HostCollectives(setup)):
        x = torch.arange(6, dtype=torch.bfloat16).view(2, 3).T
        gathered = collectives.all_gather(x + rank)
        assert torch.equal(gathered, torch.stack((x, x + 1)) + 2 * stage)
        assert torch.equal(collectives.all_reduce(x + rank), gathered.sum(0))
        passed = torch.full((2, 3), float(rank))
        (collectives.receive if stage else collectives.send)(passed, len(passed))
        assert (passed == tensor_rank).all()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
def test_both_kinds_of_collectives_between_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program = "import sys, tests.cuda.test_parallel as t; t.exchange(sys.argv[1], int(sys.argv[2]))"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", program, tmp_path / "store", str(rank)],
            cwd=Path(__file__).parents[2],
        )
        for rank in range(4)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_group_of_one_rank_inside_a_graph(tmp_path, monkeypatch, deterministic):
    """Between two of our kernels, which start early on a Hopper."""
    from ferrule_cuda._gpu.kernels.norm import add_partials
    from ferrule_cuda.backend import CudaBackend

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = CudaBackend(Options(deterministic=deterministic, placement=Placement(device_index=0)))
    setup = part_setup(backend)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        collectives = backend.collectives(setup)
        assert dist.get_backend(collectives.tensor_group) == "nccl"

        def step(x):
            summed = collectives.all_reduce(add_partials(backend.launch, x, x.dtype))
            gathered = collectives.all_gather(summed).view(2, 2, -1)
            return {"sum": add_partials(backend.launch, gathered, x.dtype)}

        example = torch.zeros(2, 4, 4096, device=backend.device)
        step(example)
        replay = backend.graphs(setup).compile(step, setup.limits.shape(4), example)
        for _ in range(3):
            x = torch.randn_like(example)
            assert torch.equal(replay(x)["sum"], x.sum(0).view(2, 2, -1).sum(0))
    finally:
        replay = None  # NCCL waits for the graphs that hold its communicator
        dist.destroy_process_group()
        backend.close()


@pytest.mark.gpu
@pytest.mark.parametrize(("tensor_size", "num_stages"), [(2, 1), (1, 2)])
def test_two_ranks_on_one_card_answer_as_one(tmp_path, tensor_size, num_stages):
    from tests.support.ranks import assert_same, job, run_alone, run_split
    from tests.support.tiny_models import save_tiny

    def on_gpu(name, quantization=None, **fields):
        options = {"backend_options": GLOO, "quantization": quantization, "memory_utilization": 0.1}
        return job(save_tiny(tmp_path / name, name, **fields), device="cuda", options=options)

    jobs = {name: on_gpu(name) for name in ("gemma3", "opt-350m", "qwen3_moe")}
    jobs["straddled blocks"] = on_gpu("llama", "q8_0", hidden_size=96, num_attention_heads=6)
    split = run_split(jobs, tensor_size=tensor_size, num_stages=num_stages)
    for name, config in jobs.items():
        assert_same(split[name], run_alone(config))
