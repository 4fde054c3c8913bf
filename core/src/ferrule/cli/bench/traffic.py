"""Sending a workload to a server, as users would arrive."""

import asyncio
import itertools
import json
import math
import random
import time
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from ..endpoint import Endpoint, RequestError
from .stream import EventStream, Stream
from .workloads import Job, Workload


@dataclass(slots=True)
class Visit:
    """One request. Times are `perf_counter` values."""

    stream: Stream
    num_wanted_tokens: int
    due_at: float
    sent_at: float = math.nan
    ended_at: float = math.nan
    error: str | None = None


@dataclass(frozen=True)
class Run:
    visits: list[Visit]
    seconds: float
    client_cpu_seconds: float


@dataclass(frozen=True)
class Traffic:
    endpoint: Endpoint
    model: str
    request_rate: float = math.inf
    max_concurrency: int | None = None
    seed: int = 0
    extra_body: dict[str, Any] = field(default_factory=dict)
    route: str = "/v1/completions"
    burstiness: float = 1.0

    async def run(self, workload: Workload, jobs: list[Job]) -> Run:
        """The clock runs from the first request to the end of the last reply."""
        bodies = [await self._body(workload, job) for job in jobs]
        new_stream = Stream if self.route.endswith("/completions") else EventStream
        arrivals = arrival_seconds(len(jobs), self.request_rate, self.seed, self.burstiness)
        slots = asyncio.Semaphore(self.max_concurrency or len(jobs))
        visits = []

        async def send(visit: Visit, body: bytes) -> None:
            visit.sent_at = time.perf_counter()
            try:
                await self.endpoint.request(self.route, body, visit.stream.read)
                visit.stream.check_whole()
            except RequestError as error:
                visit.error = str(error)
            visit.ended_at = time.perf_counter()
            slots.release()
            progress.update()

        with tqdm(total=len(jobs), desc=workload.name, disable=None, leave=False) as progress:
            began, cpu_began = time.perf_counter(), time.process_time()
            async with asyncio.TaskGroup() as tasks:
                for job, body, arrival in zip(jobs, bodies, arrivals, strict=True):
                    visit = Visit(
                        new_stream(workload.n), workload.n * job.max_tokens, began + arrival
                    )
                    visits.append(visit)
                    if (seconds_early := visit.due_at - time.perf_counter()) > 0:
                        await asyncio.sleep(seconds_early)
                    await slots.acquire()
                    tasks.create_task(send(visit, body))
            return Run(visits, time.perf_counter() - began, time.process_time() - cpu_began)

    async def _body(self, workload: Workload, job: Job) -> bytes:
        body = {
            "model": self.model,
            **await self._prompt(job),
            "n": workload.n,
            "temperature": workload.temperature,
            "top_p": workload.top_p,
            "ignore_eos": True,
            "stream": True,
        } | self.extra_body
        sent = {name: value for name, value in body.items() if value is not None}
        return json.dumps(sent, separators=(",", ":")).encode()

    async def _prompt(self, job: Job) -> dict[str, Any]:
        """The fields that the protocols name differently."""
        usage = {"stream_options": {"include_usage": True}}
        if self.route == "/v1/completions":
            return {"prompt": job.prompt_ids, "max_tokens": job.max_tokens} | usage
        text = await self.endpoint.detokenize(self.model, job.prompt_ids)
        if self.route == "/v1/responses":
            return {"input": text, "max_output_tokens": job.max_tokens}
        chat = {"messages": [{"role": "user", "content": text}], "max_tokens": job.max_tokens}
        return chat if self.route == "/v1/messages" else chat | usage


def arrival_seconds(
    num_requests: int, rate: float, seed: int, burstiness: float = 1.0
) -> list[float]:
    """Gaps from a gamma distribution of that shape, which at 1 makes a Poisson process.

    It starts with an arrival. At an infinite rate all arrive at once.
    """
    gamma = random.Random(seed).gammavariate
    gaps = (gamma(burstiness, 1 / burstiness) / rate for _ in range(num_requests - 1))
    return list(itertools.accumulate(gaps, initial=0.0))
