"""10,000 mixed requests against one server: `nox -s soak`.

The KV cache is small, so that requests queue, preempt one another and evict cached prefixes.
"""

import asyncio
import random

import anthropic
import psutil
import pytest

from tests.soak.users import MAX_BODY_BYTES, MAX_MODEL_LEN, Users
from tests.support.hub import PYTHIA_14M, model_folder
from tests.support.server import serve, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

NUM_ROUNDS, ROUND_SIZE, NUM_USERS = 10, 1000, 48
NUM_SETTLING_ROUNDS = 3  # for allocators' pools to reach their working size
MAX_GROWTH_BYTES = 4 * 2**20  # over the other 7,000 requests: 600 bytes each

FLAGS = [
    *("--dtype=float32", "--max-num-seqs=32", "--block-size=16", "--num-gpu-blocks-override=48"),
    *(f"--max-model-len={MAX_MODEL_LEN}", f"--max-body-bytes={MAX_BODY_BYTES}"),
    "--max-stop-strings=100",
    f"--max-stored-bytes={2**19}",  # full within the settling rounds
    "--chat-template={% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
]


async def soak(server, processes):
    """Gives the users, and each process's resident bytes after each round."""
    resident = {name: [] for name in processes}
    claude = anthropic.AsyncAnthropic(base_url=server.url, api_key="-", max_retries=0)
    async with server.async_client() as client, claude:
        users = Users(server, client, claude)
        await users.learn_answers()
        for first in range(0, NUM_ROUNDS * ROUND_SIZE, ROUND_SIZE):
            seeds = iter(range(first, first + ROUND_SIZE))
            await asyncio.gather(*(keep_visiting(users, seeds) for _ in range(NUM_USERS)))
            server.wait_until_idle()
            for name, process in processes.items():
                resident[name].append(process.memory_info().rss)
    return users, resident


async def keep_visiting(users, seeds):
    for seed in seeds:
        await users.visit(random.Random(seed))


def test_every_request_ends_once_and_nothing_accumulates(record_property):
    with serve(model_folder(PYTHIA_14M), *FLAGS) as server:
        (engine,) = server.children()
        processes = {"front end": psutil.Process(server.process.pid), "engine": engine}
        assert server.get("/health").status == 200
        num_files = {process: process.num_fds() for process in processes.values()}

        users, resident = asyncio.run(soak(server, processes))

        ends = {
            reason: server.metric("vllm:request_success_total", finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        num_preemptions = server.metric("vllm:num_preemptions_total")
        record_property("measured", f"requests: {dict(users.outcomes)}")
        record_property("measured", f"samples: {ends}; {num_preemptions:.0f} preemptions")
        for name, sizes in resident.items():
            shown = " ".join(f"{size / 2**20:.1f}" for size in sizes)
            record_property("measured", f"resident MiB of the {name}, by round: {shown}")

        assert users.outcomes.total() == NUM_ROUNDS * ROUND_SIZE
        assert ends["error"] == 0
        assert ends["stop"] + ends["length"] >= users.num_answered_choices
        assert ends["abort"] > users.outcomes["left"] / 2
        assert num_preemptions > 0
        assert server.metric("vllm:kv_cache_usage_perc") == 0
        assert server.get("/health").status == 200
        assert "Traceback" not in server.log()
        wait_for(lambda: all(each.num_fds() <= count for each, count in num_files.items()))
        for name, sizes in resident.items():
            assert sizes[-1] - max(sizes[:NUM_SETTLING_ROUNDS]) < MAX_GROWTH_BYTES, name
