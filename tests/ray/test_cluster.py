"""A real Ray cluster of two nodes with two CPUs each: `nox -s ray`."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from ferrule import LLM, SamplingParams
from tests.cluster.helpers import (
    PROMPTS,
    assert_answers_rightly,
    generate,
    in_time,
    listening_addresses,
    open_stream,
    params,
    wait_until_gone,
)
from tests.cluster.simulated import SITE, Simulation
from tests.pooling import tiny
from tests.ray.nodes import ENV, Node, free_port
from tests.support.hub import PYTHIA_14M, model_folder
from tests.support.server import launch, serve, wait_for
from tests.support.tiny_models import save_quick_llama, save_tiny
from tests.training.policies import PROMPTS as PROMPTS_OF_IDS
from tests.training.policies import Policy, answers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ray"), reason="needs Ray: run `nox -s ray`"),
]

RAY = {"distributed_executor_backend": "ray"}


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack, self.nodes = folder, stack, []

    def add(self, *words):
        words = words or [f"--address={os.environ['RAY_ADDRESS']}"]
        node = Node(self._folder / f"{len(self.nodes)}.log", 2, *words)
        self._stack.callback(node.kill)
        node.wait_until_ready()
        self.nodes.append(node)

    def node_of(self, process):
        (node,) = [node for node in self.nodes if process in node.processes()]
        return node

    def workers(self):
        processes = (process for node in self.nodes for process in node.processes())
        return [each for each in processes if "ferrule.cluster.worker_main" in each.cmdline()]


@pytest.fixture(scope="module")
def cluster(pytestconfig):
    with ExitStack() as stack:
        patch, port = stack.enter_context(pytest.MonkeyPatch.context()), free_port()
        paths = f"{SITE}:{pytestconfig.rootpath}"
        for name, value in (
            ENV | {"PYTHONPATH": paths, "RAY_ADDRESS": f"127.0.0.1:{port}"}
        ).items():
            patch.setenv(name, value)
        patch.syspath_prepend(SITE)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for sockets
        cluster = Cluster(folder, stack)
        cluster.add("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}")
        patch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        cluster.add()
        import ray

        stack.callback(ray.shutdown)
        yield cluster


@pytest.fixture
def simulation(cluster, tmp_path):
    import ray

    yield Simulation(tmp_path)
    if not ray.is_initialized():
        ray.init()
    wait_for(lambda: ray.available_resources().get("CPU") == 4, 90)


def test_two_stages_of_two_ranks_on_two_nodes_give_one_devices_tokens(cluster, tmp_path):
    options = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_num_seqs": 4}
    save_quick_llama(tmp_path)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with LLM(tmp_path, **options, **sizes, **RAY) as llm:
        split = generate(llm, PROMPTS, params(logprobs=2))
        workers = cluster.workers()
        assert listening_addresses(workers) == {"127.0.0.1"}
        assert len({cluster.node_of(worker) for worker in workers}) == 2
    wait_until_gone(workers)
    with LLM(tmp_path, **options) as llm:
        assert split == generate(llm, PROMPTS, params(logprobs=2))


def test_whole_experts_on_two_nodes_give_one_devices_tokens(cluster, tmp_path):
    options = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_num_seqs": 4}
    save_tiny(tmp_path, "glm4_moe")
    whole = {"enable_expert_parallel": True, "worker_extension_cls": "tests.ray.extension.Experts"}
    with LLM(tmp_path, **options, **whole, tensor_parallel_size=3, **RAY) as llm:
        assert llm.collective_rpc("experts_held") == [[3, 32], [3, 32], [2, 32]]
        split = generate(llm, PROMPTS, params())
        workers = cluster.workers()
        assert len({cluster.node_of(worker) for worker in workers}) == 2
    wait_until_gone(workers)
    with LLM(tmp_path, **options) as llm:
        assert split == generate(llm, PROMPTS, params())


def test_a_stage_spans_nodes_only_if_it_must(cluster, simulation, caplog):
    with LLM(**simulation.args(tensor_parallel_size=2, data_parallel_size=2, **RAY)) as llm:
        assert_answers_rightly(llm)
        by_actor = {worker.ppid(): cluster.node_of(worker) for worker in simulation.workers()}
        assert len(by_actor) == len(set(by_actor.values())) == 2
    simulation.forget_workers()
    with LLM(**simulation.args(tensor_parallel_size=4, **RAY)) as llm:
        assert_answers_rightly(llm)
    places = [(each["tensor_rank"], each["device_index"]) for each in simulation.records()]
    assert sorted(places) == [(0, 0), (1, 1), (2, 0), (3, 1)]
    assert "all-reduce will cross the network" in caplog.text


def test_the_hubs_token_is_not_sent_to_the_nodes(simulation, monkeypatch):
    from ferrule.ipc.channel import Channel

    def send_frame(channel, frame, send_frame=Channel.send_frame):
        sent.append(bytes(frame))
        send_frame(channel, frame)

    sent = []
    monkeypatch.setattr(Channel, "send_frame", send_frame)
    with LLM(**simulation.args(tensor_parallel_size=2, hf_token="made-up", **RAY)) as llm:
        assert_answers_rightly(llm)
    assert sum(str(simulation.folder).encode() in message for message in sent) == 2
    assert not any(b"made-up" in message for message in sent)


def test_a_cluster_that_is_too_small_or_too_busy_is_an_error(simulation):
    with pytest.raises(ValueError, match=r"need 5 of .* 'CPU', .* has 4 \(by node: 2, 2\)"):
        LLM(**simulation.args(pipeline_parallel_size=5, **RAY))
    with (
        LLM(**simulation.args(tensor_parallel_size=2, **RAY)),
        pytest.raises(RuntimeError, match=r"3 ranks need .* has 2 of its 4 free"),
    ):
        LLM(**simulation.args(pipeline_parallel_size=3, **RAY))


def test_a_killed_worker_is_named(simulation, record_property):
    with (
        LLM(**simulation.args(tensor_parallel_size=2, **RAY)) as llm,
        in_time(record_property, "A worker killed on Ray"),
    ):
        workers = simulation.workers()
        workers[1].kill()
        wait_until_gone(workers)
        with pytest.raises(RuntimeError, match=r"^rank 1 \(.* on 127\.0\.0\.1\) was killed"):
            generate(llm, PROMPTS, params())


def test_a_killed_server_gives_its_workers_and_their_resources_back(simulation, record_property):
    simulation.order("hold-load-0")
    with launch(*simulation.flags(pipeline_parallel_size=2, **RAY)) as server:
        wait_for(lambda: len(simulation.records()) == 2, 120)
        processes = simulation.workers() + server.children()
        with in_time(record_property, "The parent killed while loading on Ray"):
            server.process.kill()
            wait_until_gone(processes)


def lose_second_node(cluster, simulation):
    """Only Ray's processes are killed, so the worker has to end by itself. Gives its rank."""
    workers = simulation.workers()
    (rank,) = [at for at, each in enumerate(workers) if cluster.node_of(each) is cluster.nodes[-1]]
    cluster.nodes[-1].kill(spare=workers)
    wait_until_gone(workers)
    return rank


def replace_second_node(cluster):
    import ray

    wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == 1, 120)
    cluster.add()


def test_a_node_lost_before_its_worker_starts_is_named(
    cluster, simulation, monkeypatch, record_property
):
    from ferrule.cluster.ray_group import RayWorkerGroup

    def get(group, answers, get=RayWorkerGroup._get):
        clock.enter_context(in_time(record_property, "A Ray node lost before its worker starts"))
        cluster.nodes[-1].kill()
        return get(group, answers)

    monkeypatch.setattr(RayWorkerGroup, "_get", get)
    lost = r"^rank [01] \(on 127\.0\.0\.1\) was lost with its Ray node before it had started"
    with ExitStack() as clock, pytest.raises(RuntimeError, match=lost):
        LLM(**simulation.args(pipeline_parallel_size=2, **RAY))
    replace_second_node(cluster)


def test_a_node_lost_while_loading_is_named(cluster, simulation, record_property):
    simulation.order("hold-load-0")
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(LLM, **simulation.args(pipeline_parallel_size=2, **RAY))
        wait_for(lambda: len(simulation.records()) == 2, 120)
        with in_time(record_property, "A Ray node lost while loading"):
            rank = lose_second_node(cluster, simulation)
            with pytest.raises(RuntimeError, match=rf"^rank {rank} .* Ray node .* while the model"):
                loading.result()
    replace_second_node(cluster)


def test_a_node_lost_in_mid_stream_is_named(cluster, simulation, record_property):
    simulation.order("slow-step")
    with serve(*simulation.flags(pipeline_parallel_size=2, **RAY)) as server:
        with (
            open_stream(server, [1], 500) as stream,
            in_time(record_property, "A Ray node lost while streaming"),
        ):
            rank = lose_second_node(cluster, simulation)
            ending = stream.read().decode()[-600:]
            wait_for(lambda: server.get("/health").status == 503)
        assert f"rank {rank} (process" in ending
        assert "lost with its Ray node" in ending
    replace_second_node(cluster)


def test_updates_and_sleep_reach_every_replica_and_rank(cluster, tmp_path):
    old = Policy(save_quick_llama(tmp_path / "old"))
    new = old.trained(tmp_path / "new")
    options = {"device": "cpu", "tensor_parallel_size": 2}
    with old.start(data_parallel_size=2, **options, **RAY) as llm:
        before = answers(llm)
        llm.sleep(level=2)
        assert llm.update_weights(new.tensors) == 1
        llm.wake_up()
        after = [answers(llm, [PROMPTS_OF_IDS[0] | {"cache_salt": salt}]) for salt in "ab"]
        workers = cluster.workers()
    with new.start(**options) as llm:
        assert after == [answers(llm, PROMPTS_OF_IDS[:1])] * 2 != [before[:3]] * 2
    wait_until_gone(workers)


def test_replicas_of_a_pooling_model_are_placed_by_ray(cluster, simulation, tmp_path):
    tiny.save(folder := tmp_path / "bert", "bert")
    texts = tiny.TEXTS * 20
    with tiny.start(folder) as llm:
        expected = [each.outputs for each in llm.embed(texts)]
    with tiny.start(folder, data_parallel_size=2, max_num_batched_tokens=64, **RAY) as llm:
        assert [each.outputs for each in llm.embed(texts)] == expected
        first, second = cluster.workers()
        first.kill()
        assert [each.outputs for each in llm.embed(texts)] == expected
    wait_until_gone([second])


def test_the_ray_data_example_answers_every_row(cluster, tmp_path, pytestconfig):
    import pyarrow as pa
    import pyarrow.parquet as pq

    prompts = [f"{count} plus {count} is" for count in range(10)] + ["", None]
    (source := tmp_path / "prompts").mkdir()
    for part in range(2):
        ids = range(part, len(prompts), 2)
        table = pa.table({"id": list(ids), "prompt": prompts[part::2]})
        pq.write_table(table, source / f"{part}.parquet")
    model, target = model_folder(PYTHIA_14M), tmp_path / "answers"
    command = [sys.executable, pytestconfig.rootpath / "examples/ray_data.py", source, target]
    command += ["--model", model, "--actors=2", "--batch-size=4", "--max-tokens=6"]
    subprocess.run(command, check=True, timeout=600)

    rows = pq.read_table(target).sort_by("id").to_pylist()
    assert [row["prompt"] for row in rows] == prompts
    assert [bool(row["error"]) for row in rows] == [False] * 10 + [True] * 2
    with LLM(model, device="cpu") as llm:
        outputs = llm.generate(prompts[:10], SamplingParams(temperature=0, max_tokens=6))
    assert [row["text"] for row in rows[:10]] == [output.outputs[0].text for output in outputs]


def test_the_ray_embedding_example_embeds_every_row(cluster, tmp_path, pytestconfig):
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [f"{count} plus {count}" for count in range(8)] + ["", "long " * 300, None]
    (source := tmp_path / "texts").mkdir()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), source / "0.parquet")
    script, target = pytestconfig.rootpath / "examples/ray_embed.py", tmp_path / "vectors"
    command = [sys.executable, script, source, target, "--actors=2", "--batch-size=4"]
    subprocess.run(command, check=True, timeout=600)

    with LLM("sentence-transformers/all-MiniLM-L6-v2", device="cpu") as llm:
        outputs = llm.embed(texts[:-1], tokenization_kwargs={"truncate_prompt_tokens": -1})
    vectors = pq.read_table(target).sort_by("id")["embedding"].to_pylist()
    assert vectors == [*(output.outputs.embedding for output in outputs), None]


def test_the_loss_of_the_head_node_is_named(cluster, tmp_path, record_property):
    """It comes last, as it ends the cluster."""
    import ray

    ray.shutdown()  # a driver exits when it has long been without its head
    (simulation := Simulation(tmp_path)).order("slow-step")
    with serve(*simulation.flags(pipeline_parallel_size=2, **RAY)) as server:
        workers, head = simulation.workers(), cluster.nodes[0]
        (rank,) = [at for at, each in enumerate(workers) if cluster.node_of(each) is head]
        with (
            open_stream(server, [1], 500) as stream,
            in_time(record_property, "Ray's head node lost while streaming"),
        ):
            head.kill(spare=workers)
            assert f"rank {rank} (process" in stream.read().decode()[-600:]
            wait_for(lambda: server.get("/health").status == 503)
            wait_until_gone(workers)
