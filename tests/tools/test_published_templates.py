"""Models' own chat templates, from llama.cpp's collection. `nox -s templates` downloads them."""

import os
import tarfile
from functools import partial
from pathlib import PurePath

import pytest

from ferrule.text.chat import render_chat
from tests.tools import rig

if not (ARCHIVE := os.environ.get("FERRULE_TEST_TEMPLATES")):
    pytest.skip("run `nox -s templates`", allow_module_level=True)

with tarfile.open(ARCHIVE) as archive:
    SOURCES = {
        PurePath(member.name).stem: archive.extractfile(member).read().decode()
        for member in archive
        if PurePath(member.name).match("llama.cpp/models/templates/*.jinja")
    }


def writes_calls(source):
    try:
        return "3.10" in rig.Model(source).turn(rig.CALLS[:1])
    except ValueError:
        return False


WITH_CALLS = [name for name, source in sorted(SOURCES.items()) if writes_calls(source)]


def test_no_template_is_missed():
    assert len(WITH_CALLS) >= 63, len(WITH_CALLS)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_calls_come_back_wherever_the_text_is_cut(name):
    rig.check_calls_come_back(rig.Model(SOURCES[name]))


@pytest.mark.parametrize("name", WITH_CALLS)
def test_reasoning_comes_back(name):
    rig.check_reasoning_comes_back(rig.Model(SOURCES[name]))


@pytest.mark.parametrize("has_special_markers", [False, True])
@pytest.mark.parametrize("name", WITH_CALLS)
def test_grammars_agree_with_the_template_and_the_parser(name, has_special_markers, matchers):
    model = rig.Model(SOURCES[name], has_special_markers=has_special_markers)
    rig.check_grammars(model, rig.Masks(matchers, model.tokenizer))


@pytest.mark.parametrize(
    ("name", "trigger"),
    [
        ("Kimi-K2-Thinking", "<|tool_calls_section_begin|>"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "<\uff5ctool\u2581calls\u2581begin\uff5c>"),
        ("fireworks-ai-llama-3-firefunction-v2", "functools["),
    ],
)
def test_a_template_that_renders_no_call_may_still_name_its_markers(name, trigger):
    assert rig.Model(SOURCES[name]).format.calls[0].trigger == trigger


def agent_turn(number):
    call_id, function = f"call0000{number}", {"name": "edit", "arguments": '{"mode": "safe"}'}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [
        {"role": "assistant", "reasoning": f"thought-{number}", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": f"result-{number}"},
    ]


@pytest.mark.parametrize("name", WITH_CALLS)
def test_the_server_renders_as_transformers_and_a_late_system_turn_keeps_the_prefix(name):
    render = partial(render_chat, tokenizer=rig.byte_tokenizer(SOURCES[name]), tools=rig.TOOLS)
    history = [{"role": "system", "content": "Be brief."}, rig.QUESTION]
    history += agent_turn(1) + agent_turn(2)
    late = [*history, {"role": "system", "content": "a-reminder"}]
    before, after = (render(each, is_json=True)["prompt"] for each in (history, late))
    assert after == render(late)["prompt"]
    assert after.startswith(before.partition("result-1")[0])
    assert "a-reminder" in after.partition("result-2")[2]
