"""Arguments that must reach whatever they are meant for, rather than be accepted and dropped."""

import io
from functools import partial

import pytest
from tqdm import tqdm

from ferrule import SamplingParams


def test_the_bar_counts_samples_and_can_be_turned_off(make_tiny, capsys):
    llm, screen = make_tiny(), io.StringIO()
    llm.generate(["a", "Hi"], SamplingParams(n=3), use_tqdm=partial(tqdm, file=screen))
    assert "6/6" in screen.getvalue()
    capsys.readouterr()
    llm.generate("a", use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate("a")
    assert "1/1" in capsys.readouterr().err


def test_truncation_keeps_the_end_and_special_tokens_can_be_left_out(make_tiny):
    llm = make_tiny()

    def prompt_ids(prompt, **options):
        return llm.generate(prompt, tokenization_kwargs=options)[0].prompt_token_ids

    assert prompt_ids([5, 6, 7], truncate_prompt_tokens=2) == [6, 7]
    assert prompt_ids(list(range(200)), truncate_prompt_tokens=-1) == list(range(73, 200))
    assert prompt_ids("Hi") == [1, *prompt_ids("Hi", add_special_tokens=False)]


def test_without_detokenize_there_are_ids_and_no_text(make_tiny):
    params = [SamplingParams(seed=0, logprobs=0, detokenize=each) for each in (True, False)]
    written, bare = (output.outputs[0] for output in make_tiny().generate(["Hi"] * 2, params))
    assert written.text
    assert (bare.text, bare.token_ids) == ("", written.token_ids)
    assert {each.decoded_token for row in bare.logprobs for each in row.values()} == {None}


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "<s><s>")])
def test_special_tokens_are_skipped_or_joined(make_tiny, skip, text):
    options = {"skip_special_tokens": skip, "spaces_between_special_tokens": False}
    params = SamplingParams(allowed_token_ids=[1], max_tokens=2, **options)
    assert make_tiny().generate("Hi", params)[0].outputs[0].text == text


def test_tools_and_variables_reach_the_template(make_tiny):
    (output,) = make_tiny().chat(
        [{"role": "user", "content": "Hi"}],
        chat_template="{{ tools[0].function.name }} {{ mood }} {{ messages[0].content }}",
        tools=[{"type": "function", "function": {"name": "now"}}],
        chat_template_kwargs={"mood": "calm"},
    )
    assert output.prompt == "now calm Hi"
