import json

import pytest

from ferrule.text.chat import load_chat_template, render_chat
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.source import ModelSource
from tests.support.text import (
    PYTHIA,
    SMOL,
    hub_tokenizer,
    sentencepiece_tokenizer,
    write_tiny_model,
)

HI = [{"role": "user", "content": "Hi"}]
HI_IN_PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


def test_content_in_parts_gives_the_same_prompt():
    """vllm#54486"""
    tokenizer = hub_tokenizer(SMOL)
    expected = tokenizer.wrapped.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    for messages in (HI, HI_IN_PARTS):
        assert render_chat(messages, tokenizer)["prompt_token_ids"] == expected


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}"])
def test_parts_are_not_forced_on_a_template_that_reads_strings(template):
    with pytest.raises(ValueError, match="try 'auto'"):
        render_chat(HI_IN_PARTS, hub_tokenizer(SMOL), template=template, content_format="openai")


def test_a_template_that_reads_only_parts_gets_them():
    template = "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}"
    assert render_chat(HI, hub_tokenizer(SMOL), template=template)["prompt"] == "[Hi]"


@pytest.mark.parametrize("calls", [None, []])
def test_a_reply_that_is_sent_back_has_no_empty_fields(calls):
    template = "{% for m in messages %}{{ m | sort | join(' ') }};{% endfor %}"
    reply = {"role": "assistant", "content": None, "name": None, "tool_calls": calls}
    rendered = render_chat([*HI, reply], hub_tokenizer(SMOL), template=template)
    assert rendered["prompt"] == "content role;content role;"


def test_a_developer_is_the_system_unless_the_template_knows_that_role():
    def prompt(role, template=None):
        messages = [{"role": role, "content": "Be brief"}, *HI]
        return render_chat(messages, hub_tokenizer(SMOL), template=template)["prompt"]

    assert prompt("developer") == prompt("system")
    assert prompt("developer", "{{ messages[0].role == 'developer' }}") == "True"


def test_a_message_is_never_run_as_a_template():
    messages = [{"role": "user", "content": "{{ 6 * 7 }}"}]
    assert "{{ 6 * 7 }}" in render_chat(messages, hub_tokenizer(SMOL))["prompt"]


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([], {}, "messages is empty"),
        (["Hi"], {}, r"messages\[0\] must be a dict"),
        ([{"content": "Hi"}], {}, "role"),
        ([{"role": "user", "content": 5}], {}, "content"),
        ([{"role": "user", "content": "\ud800"}], {}, "lone surrogate"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image"),
        (HI, {"template": "{{ ''.__class__.__mro__ }}"}, "SecurityError"),
        (HI, {"template": "{% if %}"}, "TemplateSyntaxError"),
        (HI, {"template": "misspelt.jinja"}, "not a Jinja template"),
        (HI, {"template_kwargs": {"tokenize": False}}, "cannot be a template variable"),
        (HI, {"continue_final_message": True}, "add_generation_prompt=False"),
    ],
)
def test_bad_conversations_are_refused(messages, options, error):
    with pytest.raises(ValueError, match=error):
        render_chat(messages, hub_tokenizer(SMOL), **options)


def test_a_base_model_has_no_chat():
    with pytest.raises(ValueError, match=r"no chat template.*--chat-template"):
        render_chat(HI, hub_tokenizer(PYTHIA))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_reads_the_same_in_any_encoding(tmp_path, encoding):
    (tmp_path / "t").write_text("é{{ x }}", encoding=encoding)
    assert load_chat_template(str(tmp_path / "t")) == "é{{ x }}"


def test_a_folder_with_no_tokenizer_is_an_error(tmp_path):
    write_tiny_model(tmp_path)
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        Tokenizer.load(ModelSource(str(tmp_path)), trust_remote_code=False)


def test_a_tokenizers_own_code_needs_trust(tmp_path):
    sentencepiece_tokenizer().wrapped.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        Tokenizer.load(ModelSource(str(tmp_path)), trust_remote_code=False)
    assert not (tmp_path / "ran").exists()
