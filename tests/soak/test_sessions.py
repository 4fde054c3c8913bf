"""Long sessions that outgrow the device's cache, with aborts and a killed worker: `nox -s soak`.

On the CPU logits never depend on the batch or the cache, so each reply must equal an uncached one.
"""

import asyncio
import random
import shutil
from collections import Counter
from pathlib import Path

import openai
import psutil
import pytest

from tests.support.hub import PYTHIA_14M, model_folder
from tests.support.server import serve
from tests.support.tiny_models import save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

NUM_ROUNDS, NUM_SESSIONS, NUM_TURNS = 8, 24, 5
KILLED_IN_ROUND, NUM_SETTLING_ROUNDS = 1, 5
MAX_GROWTH_BYTES = 4 * 2**20
SYSTEM_PROMPT = list(range(1000, 1100))
MODEL_FLAGS = ["--dtype=float32", "--max-model-len=512", "--max-num-seqs=8"]
FLAGS = ["--block-size=16", "--data-parallel-size=2", "--distributed-executor-backend=mp"]
# A round's sessions take some 400 blocks. The device has 80, and the host 340.
DENSE_SIZES = ["--num-gpu-blocks-override=80", "--kv-offloading-size=0.032"]
# They leave some 200 snapshots too. The device has 20 slots and 38 blocks, the host 72 and 1,168.
HYBRID_SIZES = ["--kv-cache-memory-bytes=666000", "--kv-offloading-size=0.01"]


class Sessions:
    def __init__(self, server, client):
        self.server, self.client = server, client
        self.replies, self.outcomes = [], Counter()

    async def converse(self, rng):
        history, salt = [*SYSTEM_PROMPT], rng.choice([None, None, "private"])
        for _ in range(NUM_TURNS):
            history += (rng.randrange(2, 50_000) for _ in range(rng.randint(10, 60)))
            try:
                if rng.random() < 0.2:
                    async with await self.ask(history, salt, stream=True) as stream:
                        await (anext(stream) if rng.random() < 0.5 else asyncio.sleep(0))
                    self.outcomes["left"] += 1
                reply = new_tokens(await self.ask(history, salt))
            except openai.APIError:
                self.outcomes["failed"] += 1
                continue
            self.outcomes["answered"] += 1
            self.replies.append(([*history], reply))
            history += reply[0]

    def ask(self, token_ids, salt=None, **options):
        extra = {"cache_salt": salt, "return_token_ids": True, "ignore_eos": True}
        fields = {"max_tokens": 12, "temperature": 0, "logprobs": 0, "extra_body": extra}
        model = self.server.model
        return self.client.completions.create(model=model, prompt=token_ids, **fields, **options)


def new_tokens(completion):
    (choice,) = completion.choices
    return choice.token_ids, choice.logprobs.token_logprobs


def workers(server):
    return [each for each in server.children() if "worker_main" in " ".join(each.cmdline())]


async def kill_a_worker(sessions, num_before):
    while sessions.outcomes["answered"] < num_before + NUM_SESSIONS:
        await asyncio.sleep(0.01)
    workers(sessions.server)[0].kill()


async def soak(server):
    """Gives the sessions, and the resident bytes of all processes after each round."""
    resident = []
    async with server.async_client() as client:
        sessions = Sessions(server, client)
        for number in range(NUM_ROUNDS):
            seeds = range(number * NUM_SESSIONS, (number + 1) * NUM_SESSIONS)
            tasks = [sessions.converse(random.Random(seed)) for seed in seeds]
            if number == KILLED_IN_ROUND:
                tasks.append(kill_a_worker(sessions, sessions.outcomes["answered"]))
            await asyncio.wait_for(asyncio.gather(*tasks), 600)
            server.wait_until_idle()
            processes = [psutil.Process(server.process.pid), *server.children()]
            resident.append(sum(each.memory_info().rss for each in processes))
    return sessions, resident


async def differing(server, replies):
    async with server.async_client() as client:
        uncached = Sessions(server, client)
        return [ids for ids, reply in replies if new_tokens(await uncached.ask(ids)) != reply]


def save_hybrid(folder):
    save_tiny(folder, "qwen3_5", vocab_size=50_304, max_position_embeddings=512)
    for path in Path(model_folder(PYTHIA_14M)).glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


@pytest.mark.parametrize("is_hybrid", [False, True], ids=["dense", "hybrid"])
def test_no_session_hangs_leaks_or_differs_from_an_uncached_one(
    is_hybrid, tmp_path, record_property
):
    model = save_hybrid(tmp_path) if is_hybrid else model_folder(PYTHIA_14M)
    with serve(
        model, *MODEL_FLAGS, *FLAGS, *(HYBRID_SIZES if is_hybrid else DENSE_SIZES)
    ) as server:
        sessions, resident = asyncio.run(soak(server))
        num_restored = server.metric("vllm:external_prefix_cache_hits_total")
        num_snapshots = server.metric("ferrule:restored_snapshots_total")
        restored = f"{num_restored:.0f} tokens and {num_snapshots:.0f} snapshots restored"
        record_property("measured", f"{dict(sessions.outcomes)}; {restored}")
        record_property("measured", f"resident MiB: {[round(x / 2**20, 1) for x in resident]}")
        assert num_restored > 10_000
        assert num_snapshots > 100 or not is_hybrid
        assert sessions.outcomes["left"] > 100
        assert sessions.outcomes["failed"] <= NUM_SESSIONS
        assert "1 of 2 left" in server.log()
        assert len(workers(server)) == 1
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        assert resident[-1] - max(resident[:NUM_SETTLING_ROUNDS]) < MAX_GROWTH_BYTES
    with serve(model, *MODEL_FLAGS, "--no-enable-prefix-caching") as server:
        assert not asyncio.run(differing(server, sessions.replies))
