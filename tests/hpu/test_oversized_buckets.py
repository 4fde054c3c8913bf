"""HabanaAI/vllm-fork#232: Qwen2-7B died in warm-up with "Graph compile failed, synStatus 26"."""

import os
import re
from dataclasses import replace

from ferrule.backend import Options
from ferrule.cli.bench.shapes import SHAPES
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.tiny_models import LLAMA
from ferrule.models.config import ModelConfig
from ferrule.weights.source import ModelSource
from ferrule.worker.memory_plan import memory_plan
from ferrule.worker.protocol import WorkerConfig
from tests.support.server import serve

RANGES = {
    "PROMPT_BS": (100, 100, 100),
    "PROMPT_SEQ": (2048, 2048, 2048),
    "DECODE_BS": (100, 100, 100),
    "DECODE_SEQ": (2048, 2048, 2560),
}
SCRIPT = {
    "VLLM_GRAPH_RESERVED_MEM": "0.1",
    "VLLM_GRAPH_PROMPT_RATIO": "0.9",
    "VLLM_PROMPT_USE_FUSEDSDPA": "1",
    "VLLM_ENGINE_ITERATION_TIMEOUT_S": "100",
} | {
    f"VLLM_{name}_BUCKET_{end}": str(size)
    for name, sizes in RANGES.items()
    for end, size in zip(("MIN", "STEP", "MAX"), sizes, strict=True)
}
CUT = "Prompt buckets of up to 100 x 2,048 = 204,800 tokens are cut to 2,048"


def test_at_full_size_no_shape_exceeds_the_budget(gaudi, log):
    os.environ.update(SCRIPT)
    config = WorkerConfig(
        source=ModelSource("qwen2-7b"),
        device="hpu",
        options=Options(memory_utilization=0.9),
        max_num_seqs=128,
    )
    plan = memory_plan(config, ModelConfig("qwen2-7b", SHAPES["qwen2-7b"]), 96 * 2**30)
    assert {step.shape.num_tokens for step in plan.steps} == {100, 2048}
    assert max(step.largest.nbytes for step in plan.steps) <= 2**31
    assert plan.num_blocks * 128 >= 100 * 2560
    assert log.text.count(CUT) == 1
    assert log.text.count("VLLM_DECODE_SEQ_BUCKET_MAX has no effect") == 1


def test_the_server_drops_a_bucket_that_fails_and_serves_the_right_tokens(gaudi, tmp_path):
    sizes = {"num_heads": 2, "num_kv_heads": 1, "head_dim": 8, "rotary_dim": 8}
    model = replace(LLAMA, model_type="qwen2", windows=(None,), **sizes)
    model.save(tmp_path)
    flags = "--device hpu --dtype float32 --block-size 128 --max-num-seqs 128 --max-model-len 2560"
    flags += " --gpu-memory-utilization 0.9 --skip-tokenizer-init"
    prompt = [17, 4, 230, 99, 61]
    with serve(tmp_path, *flags.split(), env=SCRIPT | {"FAKE_GAUDI_FAILS": "2048"}) as server:
        request = {"prompt": prompt, "max_tokens": 6, "temperature": 0, "return_token_ids": True}
        reply, log = server.post("/v1/completions", request), server.log()

    assert CUT in log
    (dropped,) = re.findall("Bucket dropped.*", log)
    assert re.search("2048 tokens in 100 sequences.*synStatus 26", dropped)
    assert "prompts advance one token a step" in log
    output_ids = reply.json()["choices"][0]["token_ids"]
    best = ReferenceModel(model).logprobs(prompt + output_ids[:-1]).argmax(1)
    assert output_ids == best[-6:].tolist()
