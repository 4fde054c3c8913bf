"""SmolLM2 through `LLM` and `LLMEngine`."""

import math

import numpy as np
import pytest

from ferrule import SamplingParams, TextPrompt, TokensPrompt
from ferrule.lora.request import LoRARequest
from ferrule.sampling_params import RequestOutputKind

pytestmark = pytest.mark.xdist_group("smol")

COUNTING = "1, 2, 3, 4,"


def greedy(**options):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12} | options)


def sample_of(llm, params, prompt=COUNTING):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0]


def stream(llm, prompt, params, kind=RequestOutputKind.DELTA):
    engine, params.output_kind = llm.llm_engine, kind
    engine.add_request("stream", prompt, params)
    while engine.has_unfinished_requests():
        yield from engine.step()


def test_every_form_of_a_prompt_gives_the_same_text(smol):
    ids = smol.get_tokenizer().encode(COUNTING)
    prompts = [COUNTING, TextPrompt(prompt=COUNTING), ids, TokensPrompt(prompt_token_ids=ids)]
    outputs = smol.generate([*prompts, np.array(ids)], greedy(max_tokens=6))
    assert [output.prompt for output in outputs] == [COUNTING, COUNTING, None, None, None]
    for output in outputs:
        (sample,) = output.outputs
        assert (output.prompt_token_ids, output.finished, output.metrics) == (ids, True, None)
        assert (sample.text, sample.finish_reason) == (" 5, 6,", "length")
        assert sample.logprobs is sample.cumulative_logprob is None


def test_chat_ends_at_eos_which_stays_out_of_the_text(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    sample = smol.chat(messages, greedy(max_tokens=40, skip_special_tokens=False))[0].outputs[0]
    assert "Paris" in sample.text
    assert sample.text == smol.get_tokenizer().decode(sample.token_ids[:-1])
    assert (sample.finish_reason, sample.stop_reason, sample.token_ids[-1]) == ("stop", None, 2)


def test_a_seed_holds_beside_an_unseeded_request(smol):
    """vllm#51226"""
    params = SamplingParams(seed=42, temperature=0.8)
    alone = sample_of(smol, params, "Once upon a time").token_ids
    for _ in range(4):
        _, beside = smol.generate(["Hi", "Once upon a time"], [SamplingParams(), params])
        assert beside.outputs[0].token_ids == alone


def test_seeded_samples_differ_repeat_and_each_end_once(smol):
    """vllm#11898"""
    params = SamplingParams(n=4, seed=1, stop=["."], logprobs=0)
    whole = smol.generate("The cat", params)[0].outputs
    chunks = [each for output in stream(smol, "The cat", params) for each in output.outputs]
    assert sorted(chunk.index for chunk in chunks if chunk.finished()) == [0, 1, 2, 3]
    assert len({sample.text for sample in whole}) == 4
    for index, sample in enumerate(whole):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert "".join(chunk.text for chunk in own) == sample.text
        assert [entry for chunk in own for entry in chunk.logprobs] == sample.logprobs
    assert sample_of(smol, SamplingParams(seed=3, stop="."), "The cat").text == whole[2].text


@pytest.mark.parametrize(
    ("options", "text", "stop_reason", "num_tokens"),
    [
        ({"stop": "6, 7"}, " 5, ", "6, 7", 8),
        ({"stop": "6, 7", "include_stop_str_in_output": True}, " 5, 6, 7", "6, 7", 8),
        ({"stop": "6, 7", "max_tokens": 8}, " 5, ", "6, 7", 8),
        ({"stop": "6, x"}, " 5, 6, 7, 8,", None, 12),
        ({"stop": "6, x", "max_tokens": 6}, " 5, 6,", None, 6),
        ({"stop": ",", "min_tokens": 3}, " 5, 6", ",", 6),
        ({"stop_token_ids": [28]}, " 5", 28, 3),
        ({"stop_token_ids": [28], "include_stop_str_in_output": True}, " 5,", 28, 3),
    ],
)
def test_stops_read_the_same_streamed_or_not(smol, options, text, stop_reason, num_tokens):
    """vllm#3574"""
    whole = sample_of(smol, greedy(**options))
    assert (whole.text, whole.stop_reason, len(whole.token_ids)) == (text, stop_reason, num_tokens)
    assert whole.finish_reason == ("stop" if stop_reason else "length")
    assert "".join(o.outputs[0].text for o in stream(smol, COUNTING, greedy(**options))) == text
    growing = list(stream(smol, COUNTING, greedy(**options), RequestOutputKind.CUMULATIVE))
    assert [len(o.outputs[0].token_ids) for o in growing] == list(range(1, num_tokens + 1))
    assert growing[-1].outputs == [whole]


def test_logprobs_have_ranks_and_texts(smol):
    (output,) = smol.generate(COUNTING, greedy(max_tokens=3, logprobs=2, prompt_logprobs=0))
    sample, tokenizer = output.outputs[0], smol.get_tokenizer()
    assert output.prompt_logprobs[0] is None
    assert [list(each) for each in output.prompt_logprobs[1:]] == [
        [token_id] for token_id in output.prompt_token_ids[1:]
    ]
    chosen = [each[i] for i, each in zip(sample.token_ids, sample.logprobs, strict=True)]
    assert [(each.rank, each.decoded_token) for each in chosen] == [(1, " "), (1, "5"), (1, ",")]
    assert sample.cumulative_logprob == pytest.approx(sum(each.logprob for each in chosen))
    second_id, second = list(sample.logprobs[0].items())[1]
    assert (second.rank, second.decoded_token) == (2, tokenizer.decode(second_id))


def test_bad_words_are_not_generated(smol):
    prompt = "The capital of France is"
    assert sample_of(smol, greedy(max_tokens=3), prompt).text.startswith(" Paris")
    assert " Paris" not in sample_of(smol, greedy(max_tokens=3, bad_words=["Paris"]), prompt).text


BAD_REQUESTS = [
    ("", {}, "empty"),  # vllm#7632
    ({"prompt_token_ids": []}, {}, "empty"),
    ([5] * 128, {}, "128 tokens and max_model_len=128"),
    ([5, -1], {}, "-1 at index 1"),  # vllm#51795
    ([49152], {}, "from 0 to 49151"),
    ([5, True], {}, "True at index 1"),
    ([5, 1.0], {}, "1.0 at index 1"),
    ([math.nan], {}, "nan at index 0"),
    ([10**5000], {}, "an integer of 16610 bits"),
    ("a\udc80", {}, "lone surrogate U\\+DC80"),
    (b"Hi", {}, "must be a string"),
    ({"promt": "Hi"}, {}, "did you mean 'prompt'"),
    ({"prompt": "Hi", "multi_modal_data": {"image": 1}}, {}, "multi_modal_data.*image"),
    ("Hi", {"logit_bias": {"49152": 5}}, "logit_bias has 49152"),  # vllm#16529
    ("Hi", {"stop_token_ids": [151645], "min_tokens": 2}, "stop_token_ids has"),  # vllm#54195
    ("Hi", {"allowed_token_ids": [49152]}, "allowed_token_ids has"),
    ("Hi", {"logprobs": 21}, "max_logprobs is 20"),
    ("Hi", {"prompt_logprobs": -1}, "max_logprobs is 20"),
]


def test_bad_requests_leave_a_running_stream_untouched(smol):
    running = stream(smol, COUNTING, greedy())
    text = next(running).outputs[0].text
    for prompt, options, error in BAD_REQUESTS:
        with pytest.raises(ValueError, match=error):
            smol.llm_engine.add_request("bad", prompt, SamplingParams(**options))
    with pytest.raises(ValueError, match="in use"):
        smol.llm_engine.add_request("stream", "Hi", greedy())
    for arrival_time in ("now", math.nan):
        with pytest.raises(ValueError, match="arrival_time"):
            smol.llm_engine.add_request("bad", "Hi", greedy(), arrival_time)
    for request_ids in (5, ["stream", ["bad"]]):
        with pytest.raises(ValueError, match="must be a string"):
            smol.llm_engine.abort_request(request_ids)
    with pytest.raises(ValueError, match="LoRA"):
        smol.generate("Hi", lora_request=LoRARequest("a", 1, "path"))
    assert text + "".join(output.outputs[0].text for output in running) == " 5, 6, 7, 8,"


def test_one_bad_prompt_keeps_its_whole_batch_out(smol):
    before = smol.get_metrics()
    with pytest.raises(ValueError, match="prompt 1: the prompt is empty"):
        smol.generate(["Hi", "", "Hi"])
    with pytest.raises(ValueError, match="1 entries for 2 prompts"):
        smol.generate(["Hi", "Hi"], [greedy()])
    assert smol.get_metrics() == before
