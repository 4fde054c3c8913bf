"""A real model and tokenizer, judged by `jsonschema`."""

import json

import jsonschema
import pytest

from ferrule import LLM, SamplingParams
from tests.structured.schemas import SCHEMAS
from tests.support.hub import SMOL, model_folder

pytestmark = [pytest.mark.xdist_group("structured_smol"), pytest.mark.devices("cpu")]


@pytest.fixture(scope="module")
def smol(device):
    with LLM(model_folder(SMOL), device=device, max_model_len=512, max_num_seqs=64) as llm:
        yield llm


@pytest.mark.parametrize(
    ("n", "max_tokens"), [(1, 48), pytest.param(10, 256, marks=pytest.mark.slow)]
)
def test_all_replies_that_finish_are_valid(smol, n, max_tokens, record_property):
    chats = [[{"role": "user", "content": f"Write {what} as JSON."}] for what in SCHEMAS]
    options = {"n": n, "max_tokens": max_tokens, "seed": 0}
    params = [SamplingParams(structured_outputs={"json": x}, **options) for x in SCHEMAS.values()]
    num_finished = 0
    for output, schema in zip(smol.chat(chats, params), SCHEMAS.values(), strict=True):
        for sample in output.outputs:
            assert sample.finish_reason in ("stop", "length")
            if sample.finish_reason == "stop":
                checker = jsonschema.FormatChecker()
                jsonschema.validate(json.loads(sample.text), schema, format_checker=checker)
                num_finished += 1
    record_property("measured", f"{num_finished} of {n * len(SCHEMAS)} replies finished, all valid")
    assert num_finished >= n * len(SCHEMAS) / 4
