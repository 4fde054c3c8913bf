"""Every causal and image-text type of transformers, made tiny: right, or refused for a true cause.

`nox -s sweep` runs it, and lists what became of each type.
"""

import inspect
import re
from collections import defaultdict

import pytest
import torch

from tests.support.logprobs import greedy_completions, random_prompts, rows_of, small_worker

pytestmark = pytest.mark.slow

# The counts leave out these, and not today's zoo, so that adding a family does not lower them.
FIRST_ZOO = {"llama", "gpt_neox", "qwen2", "gpt2", "opt", "mistral", "qwen3", "gemma2", "gemma3"}
FIRST_ZOO |= {"gemma3_text", "phi3", "mixtral", "qwen3_moe", "phimoe"}

# Each cause of a refusal, and what the model's modules, config or source must then show.
CAUSES = {
    "encoder-decoder": '"is_encoder_decoder": true',
    "state-space or recurrent layers": "Mamba|DeltaNet|Rwkv|Recurrent|LSTM",
    "convolution layers": r"Conv1d\(",
    "makes its own attention mask": "def prepare_dynamic_mask",
    "ALiBi": "def build_.*alibi",
    "attention sinks": "s_aux=",
    "sparse attention": r"Indexer\(",
    "bidirectional": '"is_decoder": false|use_bidirectional_attention',
    "tokens mix outside": r"LightningAttention\(",
    "ignores position_ids": r"arange\(\s*(past_key_values_length|seq_length)",
    "positions do not count from 0": r"padding_idx \+ 1",
    "no length of context": r"\A(?![\s\S]*\"max_position_embeddings\": \d)",
    "do not call transformers' AttentionInterface": r"matmul\(q|bmm\(|einsum",
}


@pytest.fixture(scope="module")
def outcomes():
    found = defaultdict(list)
    yield found
    for outcome, types in sorted(found.items()):
        print(f"\n{outcome} ({len(types)}): {' '.join(types)}")


def pytest_generate_tests(metafunc):
    if "model_type" in metafunc.fixturenames:
        from transformers.models.auto import modeling_auto

        causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        image_text = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        metafunc.parametrize("model_type", sorted({*causal, *image_text}))


def run(folder):
    """The completions and the kinds of ops, or the refusal."""
    settings = {"model_impl": "transformers", "max_model_len": 64, "max_num_batched_tokens": 32}
    try:
        with small_worker(folder, "cpu", **settings) as worker:
            kinds = [work.kind for node in worker._runner.model.graph.nodes for work in node.work]
            return greedy_completions(worker, random_prompts(200, 40, 7), 3), kinds, None
    except ValueError as error:
        return None, None, str(error)


@torch.no_grad()
def test_is_right_or_refused(model_type, tmp_path, outcomes):
    from tests.hf.every_type import save

    if (model := save(model_type, tmp_path)) is None:
        outcomes["not tried"].append(model_type)
        pytest.skip("transformers does not run it on text when it is made tiny so")
    completions, kinds, refusal = run(tmp_path)
    if refusal:
        cause = next((cause for cause in CAUSES if cause in refusal), None)
        source = inspect.getsource(inspect.getmodule(type(model.get_decoder())))
        assert cause, refusal
        assert re.search(CAUSES[cause], f"{model}{model.config.to_json_string(False)}{source}")
        outcomes[f"refused: {cause}"].append(model_type)
        return
    texts = (torch.tensor([each.input_ids]) for each in completions)
    expected = torch.cat([model(input_ids=x, use_cache=False).logits[0] for x in texts])
    torch.testing.assert_close(
        rows_of(completions), expected.double().log_softmax(-1), atol=2e-4, rtol=0
    )
    outcome = "whole" if kinds == ["Opaque"] else "some Opaque" if "Opaque" in kinds else "all ops"
    outcomes[outcome].append(model_type)


def test_enough_types_outside_the_zoo_run(outcomes):
    from tests.hf.every_type import CAUSAL

    def count(*names):
        return sum(x in CAUSAL and x not in FIRST_ZOO for name in names for x in outcomes[name])

    print(f"\nCausal types outside the first zoo with no Opaque op: {count('all ops')}")
    assert count("all ops") >= 60
    assert count("all ops", "some Opaque", "whole") >= 90
