"""What OpenAI's format allows, through templates that refuse it as published ones do."""

import pytest

from ferrule.text.chat import render_chat
from tests.support.text import SMOL, hub_tokenizer

USER = {"role": "user", "content": "q"}
CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments.x }}){% endfor %}"
TURN = "[{{ m.role[0] }}:{{ m.thinking }}|{{ m.content }}" + CALLS + "]"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{TURN}"


def reply(*ids, **fields):
    calls = [{"id": i, "function": {"name": "f", "arguments": {"x": i}}} for i in ids]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": call_id.upper()}


def render(messages, turn, head="", tools=None):
    template = f"{head}{{% for m in messages %}}{turn}{{% endfor %}}"
    texts = {
        render_chat(messages, hub_tokenizer(SMOL), template=template, tools=tools, is_json=is_json)[
            "prompt"
        ]
        for is_json in (False, True)
    }
    (text,) = texts
    return text.removeprefix("[u:|q]")


ONE_AT_ONCE = refusing("m.tool_calls and m.tool_calls | length > 1")
SHOWS_THE_FIRST = TURN.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
DROPS_LATE_RESULTS = (
    f"{{% if m.role != 'tool' or loop.previtem.role != 'system' %}}{TURN}{{% endif %}}"
)
NOTE = {"role": "system", "content": "n"}
BOTH = reply("a", "b", content="t", reasoning="r")


@pytest.mark.parametrize(
    ("turn", "messages", "expected"),
    [
        (TURN, [BOTH, result("b"), result("a")], "[a:r|t(a)(b)][t:|B][t:|A]"),
        (ONE_AT_ONCE, [BOTH, result("b"), result("a")], "[a:r|t(a)][t:|A][a:|(b)][t:|B]"),
        (SHOWS_THE_FIRST, [BOTH, result("a"), result("b")], "[a:r|t(a)][t:|A][a:|(b)][t:|B]"),
        (ONE_AT_ONCE, [BOTH, result("y"), result("x")], "[a:r|t(a)][t:|Y][a:|(b)][t:|X]"),
        (ONE_AT_ONCE, [BOTH, result("b")], "[a:r|t(a)][a:|(b)][t:|B]"),
        (
            refusing("m.tool_calls and m.content and m.thinking"),
            [BOTH, reply(content="t", reasoning="r")],
            "[a:r\n\nt|(a)(b)][a:r|t]",
        ),
        (refusing("not (m.content or m.tool_calls)"), [reply(reasoning="r")], "[a:r| ]"),
        (TURN, [reply(reasoning="r")], "[a:r|]"),
        (TURN, [reply("a"), NOTE, result("a")], "[a:|(a)][s:|n][t:|A]"),
        (DROPS_LATE_RESULTS, [reply("a"), NOTE, result("a")], "[a:|(a)][t:|A][s:|n]"),
        (refusing("m.tool_calls and not m.tool_calls[0].type"), [reply("a")], "[a:|(a)]"),
    ],
)
def test_a_turn_is_rewritten_only_for_a_template_that_cannot_take_it(turn, messages, expected):
    assert render([USER, *messages], turn) == expected


@pytest.mark.parametrize(
    ("uses", "expected"),
    [
        ("f.name", "f name"),
        ("f.name + f.description", "f name,description"),
        ("f.parameters.properties.items() | list", "[] name,parameters"),
    ],
)
def test_a_tool_gets_the_optional_fields_that_the_template_needs(uses, expected):
    head = "{% for f in (tools or []) | map(attribute='function') %}"
    head += f"{{{{ {uses} }}}} {{{{ f | join(',') }}}}{{% endfor %}}"
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert render([USER], TURN, head, tools) == f"{expected}[u:|q]"
