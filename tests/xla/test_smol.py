"""SmolLM2 under XLA, beside the CPU backend."""

import json
import os
import subprocess
import sys

import pytest

from ferrule import LLM, SamplingParams
from tests.support.hub import SMOL, model_folder

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Count with me: " + ", ".join(map(str, range(14))),  # longer than a step
]
SEEDED = {"seed": 7, "top_k": 40, "top_p": 0.9, "frequency_penalty": 0.4, "logit_bias": {260: 1.5}}
PARAMS = [{"temperature": 0, "max_tokens": 24}, SEEDED | {"max_tokens": 24}]
ON_THE_CPU_BACKEND = """
import json, sys
from ferrule import LLM, SamplingParams

model, prompts, params = json.load(sys.stdin)
params[1]["logit_bias"] = {int(k): v for k, v in params[1]["logit_bias"].items()}
llm = LLM(model, device="cpu", dtype="float32", max_model_len=128)
runs = [llm.generate(prompts, SamplingParams(**each), use_tqdm=False) for each in params]
print(json.dumps([[list(result.outputs[0].token_ids) for result in run] for run in runs]))
"""


@pytest.fixture(scope="module")
def llm(runtime):
    llm = LLM(
        str(model_folder(SMOL)),
        device="xla",
        dtype="float32",
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=32,
        backend_options={"decode_buckets": [4]},
    )
    yield llm
    llm.close()


@pytest.fixture(scope="module")
def expected(runtime):
    """The CPU backend is built for the environment that started this one."""
    python = os.environ.get("FERRULE_TEST_PYTHON", sys.executable)
    job = json.dumps([str(model_folder(SMOL)), PROMPTS, PARAMS])
    command = [python, "-c", ON_THE_CPU_BACKEND]
    return json.loads(subprocess.check_output(command, input=job, text=True))


def generate(llm, params):
    results = llm.generate(PROMPTS, SamplingParams(**params), use_tqdm=False)
    return [list(result.outputs[0].token_ids) for result in results]


@pytest.mark.parametrize("index", [0, 1], ids=["greedy", "seeded"])
def test_the_tokens_are_the_cpu_backends_and_nothing_compiles(runtime, llm, expected, index):
    def counts():
        metrics = runtime.metrics
        fallbacks = {op: metrics.counter_value(op) for op in metrics.executed_fallback_ops()}
        return metrics.metric_data("CompileTime")[0], fallbacks

    before = counts()
    assert generate(llm, PARAMS[index]) == expected[index]
    assert counts() == before


def test_the_cache_and_the_samplers_tables_are_donated_and_never_move(runtime, llm):
    runner = llm.llm_engine._open_core._executor._runner
    tensors = [*runner._caches, runner._sampler.bias, runner._sampler.history]

    def addresses():
        runtime.xla_model.wait_device_ops()
        return [runtime.native._unsafe_buffer_pointer(tensor) for tensor in tensors]

    def execute(step, run=runner.execute):
        wait = run(step)
        seen.append(addresses())  # at each step: two copies in turn could end where they began
        return wait

    seen = [addresses()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "execute", execute)
        generate(llm, SEEDED | {"max_tokens": 4})
    assert len(seen) > 4
    assert len(set(seen[0])) == 30 + 2
    moved = [[i for i, address in enumerate(each) if address != seen[0][i]] for each in seen]
    assert not any(moved), moved
