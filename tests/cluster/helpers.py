import time
from contextlib import contextmanager, suppress

import psutil

from ferrule import SamplingParams
from tests.cluster.simulated import answer
from tests.support.server import has_ended, wait_for

PROMPTS = [[(3 * length + at) % 12 for at in range(length)] for length in (1, 5, 40, 9, 70, 2)]
FAULT_SECONDS = 10


@contextmanager
def in_time(record_property, fault):
    """Around a fault and all that must follow it. No process has to start meanwhile."""
    began = time.monotonic()
    yield
    seconds = time.monotonic() - began
    record_property("measured", f"{fault}: {seconds:.2f} s")
    assert seconds < FAULT_SECONDS


def params(max_tokens=12, seed=7, **options):
    return SamplingParams(max_tokens=max_tokens, seed=seed, ignore_eos=True, **options)


def generate(llm, prompts, sampling):
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    return [[list(sample.token_ids) for sample in output.outputs] for output in outputs]


def assert_answers_rightly(llm):
    expected = [[answer(prompt, 7, 12, index) for index in range(2)] for prompt in PROMPTS]
    assert generate(llm, PROMPTS, params(n=2)) == expected


def wait_until_gone(processes):
    assert processes
    try:
        wait_for(lambda: all(map(has_ended, processes)), FAULT_SECONDS)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def open_stream(server, prompt, max_tokens):
    """A response whose first token has come."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
    response = server.begin("POST", "/v1/completions", body | {"model": server.model}).getresponse()
    assert response.status == 200, response.read()
    assert response.readline().startswith(b"data: ")
    return response


def listening_addresses(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
