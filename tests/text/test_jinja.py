import pytest

from ferrule import AsyncLLMEngine, EngineArgs, LLMEngine
from ferrule.text.chat import render_chat
from ferrule.text.jinja import check_syntax
from tests.support.text import SMOL, hub_tokenizer

SHOWS_ALL = (
    "{{ [messages, tools, documents, add_generation_prompt, eos_token, own | default] | tojson }}"
    "{{ tokenize is defined }}{{ chat_template is defined }}{{ strftime_now is defined }}"
    "{{ messages[-1].content }}"
)
CALL = {"id": "a", "function": {"name": "f", "arguments": '{"é": null}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}], "name": None},
    {"role": "assistant", "reasoning": "b", "tool_calls": [CALL]},
    {"role": "assistant", "thinking": "c", "content": "d"},
    {"role": "assistant", "reasoning": "", "thinking": "e", "content": "the end"},
]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tools": [{"function": {"name": "f"}}], "add_generation_prompt": False},
        {"template_kwargs": {"own": [1], "eos_token": "</s>", "documents": [{"text": "a"}]}},
    ],
)
def test_json_renders_as_in_transformers(options):
    def render(**more):
        return render_chat(MESSAGES, hub_tokenizer(SMOL), template=SHOWS_ALL, **options, **more)

    assert render(is_json=True) == render()


@pytest.mark.parametrize(
    "escape",
    [
        *("messages.append(1)", "messages[0].update(a=1)", "messages[0].__class__.mro()"),
        *("namespace(_a=1)", "'{0.__class__.__name__}'.format(messages)"),
    ],
)
def test_the_sandbox_holds_at_every_use(escape):
    template = f"{{% if messages[-1].content == 'the end' %}}{{{{ {escape} }}}}{{% endif %}}"
    for _ in range(2):
        with pytest.raises(ValueError, match="SecurityError"):
            render_chat(MESSAGES, hub_tokenizer(SMOL), template=template, is_json=True)


@pytest.mark.parametrize(
    "body",
    [
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.a = ns.a + 1 %}{{ ns }}{{ ns['a'] }}",
        "{% set ns = namespace(a=1) if loop.first else namespace() %}{{ ns.a is defined }}",
        "{{ m.content.split(sep='e') if m.content is string }}{{ m.get('x', 1) }}{{ m.x }}",
        "{{ '{0[role]}'.format(m) }}{{ loop.index0 }}{{ loop.previtem is defined }}",
        "{{ namespace(a=1).__dict__ is defined }}{{ namespace(a=1) is mapping }}",
    ],
)
def test_the_shortcuts_change_no_result(body):
    template = f"{{% for m in messages %}}{body}{{% endfor %}}"
    fast, plain = (
        render_chat(MESSAGES, hub_tokenizer(SMOL), template=template, is_json=is_json)
        for is_json in (True, False)
    )
    assert fast == plain


def test_a_syntax_error_is_found_with_no_chat():
    check_syntax("{% generation %}{% endgeneration %}")
    with pytest.raises(ValueError, match=r"line 2: .*'endfro'"):
        check_syntax("{% for m in messages %}\n{% endfro %}")


@pytest.mark.parametrize("engine", [LLMEngine, AsyncLLMEngine])
def test_a_missing_file_is_found_before_the_model_is_looked_for(engine, tmp_path):
    with pytest.raises(ValueError, match=r"examples/tool\.jinja.*check the path"):
        engine(EngineArgs(str(tmp_path / "absent"), chat_template="examples/tool.jinja"))
