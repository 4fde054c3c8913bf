"""A model's own code runs in every entry point when it is trusted, and in none when it is not."""

import asyncio
from typing import NamedTuple

import pytest
import torch

from ferrule import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from ferrule.cli import main
from tests.support.logprobs import (
    greedy_completions,
    random_prompts,
    rows_of,
    small_worker,
    transformers_rows,
)
from tests.support.remote_model import (
    encode,
    files_that_ran,
    save_remote_model,
    save_zoo_model_with_code,
)
from tests.support.server import launch, serve

PROMPT = "A tern flies farther than any other bird."
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
OPTIONS = {"device": "cpu", "dtype": "float32", "max_model_len": 128, "max_num_seqs": 4}


class Expected(NamedTuple):
    token_ids: list
    text: str


@torch.no_grad()
def transformers_answer(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, dtype=torch.float32
    )
    token_ids = encode(PROMPT)
    for _ in range(GREEDY.max_tokens):
        token_ids.append(int(model(torch.tensor([token_ids])).logits[0, -1].argmax()))
    new = token_ids[-GREEDY.max_tokens :]
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    return Expected(new, tokenizer.decode(new, skip_special_tokens=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_remote_model(tmp_path_factory.mktemp("remote"))


@pytest.fixture(scope="module")
def expected(folder):
    return transformers_answer(folder)


def test_offline(folder, expected):
    with LLM(folder, trust_remote_code=True, **OPTIONS) as llm:
        (output,) = llm.generate(PROMPT, GREEDY, use_tqdm=False)
        (chat,) = llm.chat([{"role": "user", "content": "Hi"}], GREEDY, use_tqdm=False)
    assert output.prompt_token_ids == encode(PROMPT)
    assert (list(output.outputs[0].token_ids), output.outputs[0].text) == expected
    assert chat.prompt_token_ids == encode("user: Hi\nassistant:")
    assert files_that_ran(folder) == ["configuration_tern", "modeling_tern", "tokenization_tern"]


def test_async(folder, expected):
    async def answer():
        args = AsyncEngineArgs(folder, trust_remote_code=True, **OPTIONS)
        engine = AsyncLLMEngine.from_engine_args(args)
        try:
            return [each async for each in engine.generate(PROMPT, GREEDY, "0")][-1].outputs[0]
        finally:
            engine.shutdown()

    sample = asyncio.run(answer())
    assert (list(sample.token_ids), sample.text) == expected


def served_text(folder, *flags):
    with serve(folder, "--trust-remote-code", "--dtype", "float32", *flags) as server:
        chunks = server.client.completions.create(
            model=server.model,
            prompt=PROMPT,
            temperature=0,
            max_tokens=GREEDY.max_tokens,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        return "".join(chunk.choices[0].text for chunk in chunks)


def test_served(folder, expected):
    assert served_text(folder) == expected.text


def test_served_on_two_ranks(folder, expected):
    assert served_text(folder, "--tensor-parallel-size", 2) == expected.text


@pytest.mark.parametrize("options", [{}, {"skip_tokenizer_init": True}, {"load_format": "dummy"}])
def test_untrusted_code_never_runs(tmp_path, options):
    folder = save_remote_model(tmp_path)
    with pytest.raises(ValueError, match=r"Tern-1\.5-mini.*trust_remote_code=True"):
        LLM(folder, **OPTIONS, **options)
    assert files_that_ran(folder) == []


@pytest.mark.slow
def test_a_server_runs_no_untrusted_code(tmp_path):
    folder = save_remote_model(tmp_path)
    with launch(folder) as server:
        assert server.process.wait(300) == 1
        assert "trust_remote_code" in server.log()
    assert files_that_ran(folder) == []


def test_a_family_of_the_zoo_needs_none_of_its_code(tmp_path):
    folder = save_zoo_model_with_code(tmp_path)
    with LLM(folder, skip_tokenizer_init=True, **OPTIONS) as llm:
        (bare,) = llm.generate({"prompt_token_ids": encode(PROMPT)}, GREEDY, use_tqdm=False)
    with pytest.raises(ValueError, match=r"tokenizer.*trust_remote_code=True"):
        LLM(folder, **OPTIONS)
    assert files_that_ran(folder) == []

    with LLM(folder, trust_remote_code=True, **OPTIONS) as llm:
        (trusted,) = llm.generate(PROMPT, GREEDY, use_tqdm=False)
    assert "modeling_tern" not in files_that_ran(folder)
    assert trusted.outputs[0].token_ids == bare.outputs[0].token_ids
    assert list(bare.outputs[0].token_ids) == transformers_answer(folder).token_ids


@pytest.mark.parametrize(
    "quirk", [None, "bare_weights", "forgotten_buffer", "reads_back", "chunks"]
)
def test_harmless_habits_change_no_logprob(folder, tmp_path, quirk):
    quirky = save_remote_model(tmp_path, quirk)
    with small_worker(quirky, "cpu", trust_remote_code=True, max_num_batched_tokens=32) as worker:
        completions = greedy_completions(worker, random_prompts(259, 50, 7), 4)
        assert worker.info.windows == (12, None)
        assert worker._runner.setup.options.enforce_eager == (quirk == "reads_back")
    expected = transformers_rows(folder, completions, torch.float32, trust_remote_code=True)
    torch.testing.assert_close(rows_of(completions), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "quirk", ["stored_buffer", "cached_weights", "listed_weights", "listed_positions"]
)
def test_no_value_of_the_trace_is_kept(tmp_path, quirk):
    folder = save_remote_model(tmp_path, quirk)
    with small_worker(folder, "cpu", trust_remote_code=True) as worker:
        completions = greedy_completions(worker, random_prompts(259, 50, 7), 2)
    expected = transformers_rows(folder, completions, torch.float32, trust_remote_code=True)
    torch.testing.assert_close(rows_of(completions), expected, atol=2e-4, rtol=0)


def test_explain_says_why_code_runs_whole_and_gives_no_bytes(tmp_path, capsys):
    folder = save_remote_model(tmp_path, "listed_positions")
    assert main(["explain", str(folder), "--device=cpu", "--trust-remote-code"]) == 0
    out = capsys.readouterr().out
    assert "TernForCausalLM runs whole, because TernForCausalLM reads a value" in out
    assert "iB" not in out.removeprefix(str(folder))


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        ("bypass", "do not call transformers' AttentionInterface"),
        ("one_bypass", "tokens mix outside"),
        ("token_shift", "tokens mix outside"),
        ("score_bias", "adds a bias to the scores"),
        ("far_rope", "longest position in its batch"),
        ("secret_cap", "off those of a plain forward pass"),
        ("counts_positions", "ignores position_ids"),
        ("counts_late", "ignores position_ids"),
        ("long_branch", "number of tokens, between 64 and 128"),
        ("long_factor", "number of tokens, between 64 and 128"),
        ("past_its_context", "number of tokens, between 256 and 512"),
    ],
)
def test_code_that_paging_would_change_is_refused(tmp_path, quirk, cause):
    folder = save_remote_model(tmp_path, quirk)
    with pytest.raises(ValueError, match=rf"Tern-1\.5-mini.*{cause}"):
        small_worker(
            folder, "cpu", trust_remote_code=True, dtype="bfloat16", max_num_batched_tokens=512
        )
