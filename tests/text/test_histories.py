"""Conversations as clients send them back, through templates of the kinds that models have."""

import pytest

from ferrule.text.chat import has_images, render_chat
from tests.support.text import SMOL, hub_tokenizer

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
TURN = "[{{ m.role[0] }}:{{ m.content }}]"
REFUSE = "{{ raise_exception('no') }}"
LOOP = (
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}"
)
TWO_PARTS = [{"type": "text", "text": "1"}, {"type": "text", "text": "2"}]


def render(messages, turn=TURN, **options):
    template = f"{{% for m in messages %}}{turn}{{% endfor %}}"
    return render_chat(messages, hub_tokenizer(SMOL), template=template, **options)["prompt"]


def chat(roles):
    return [{"role": ROLES[role], "content": str(index)} for index, role in enumerate(roles)]


LATE = "m.role == 'system' and not loop.first"
REFUSES_LATE = f"{{% if {LATE} %}}{REFUSE}{{% endif %}}{TURN}"
DROPS_LATE = f"{{% if not ({LATE}) %}}{TURN}{{% endif %}}"
HOISTS = (
    "{% for s in messages * loop.first if s.role == 'system' %}[s:{{ s.content }}]{% endfor %}"
    "{% if m.role != 'system' %}" + TURN + "{% endif %}"
)
KNOWS_TWO_ROLES = "{% if m.role in ['user', 'assistant'] %}" + TURN + "{% endif %}"
ALTERNATES = (
    "{% if m.role == 'system' or m.role == 'user' and not loop.first and "
    f"loop.previtem.role != 'assistant' %}}{REFUSE}{{% endif %}}{TURN}"
)


@pytest.mark.parametrize(
    ("turn", "roles", "expected"),
    [
        (TURN, "sduasu", "[s:0][s:1][u:2][a:3][s:4][u:5]"),
        (REFUSES_LATE, "du", "[s:0][u:1]"),
        (REFUSES_LATE, "sdu", "[s:0][u:1][u:2]"),
        (REFUSES_LATE, "uadu", "[u:0][a:1][u:2][u:3]"),
        (DROPS_LATE, "suasu", "[s:0][u:1][a:2][u:3][u:4]"),
        (HOISTS, "suasu", "[s:0][u:1][a:2][u:3][u:4]"),
        (KNOWS_TWO_ROLES, "uatt", "[u:0][a:1][u:2][u:3]"),
        (ALTERNATES, "suasdu", "[u:0\n\n1][a:2][u:3\n\n4\n\n5]"),
        (ALTERNATES, "usa", "[u:0\n\n1][a:2]"),
        (ALTERNATES, "uatu", "[u:0][a:1][t:2\n\n3]"),
        (ALTERNATES, "uatd", "[u:0][a:1][t:2\n\n3]"),
    ],
)
def test_a_system_turn_that_the_template_cannot_take_is_a_users(turn, roles, expected):
    assert render(chat(roles), turn) == expected


def test_a_late_system_turn_costs_no_earlier_reasoning():
    """As in Qwen 3.5, the template shows only the reasoning since the user's last turn."""
    is_recent = "'user' not in messages[loop.index :] | map(attribute='role')"
    turn = f"{{{{ m.reasoning_content if {is_recent} }}}}{REFUSES_LATE}"
    messages = chat("uats")
    messages[1]["reasoning"] = "R"
    assert render(messages, turn) == "[u:0]R[a:1][t:2\n\n3]"
    assert render([*messages[:3], *chat("u")], turn) == "[u:0][a:1][t:2][u:0]"


def test_two_turns_of_the_users_own_are_left_for_the_template_to_refuse():
    with pytest.raises(ValueError, match="TemplateError: no"):
        render(chat("uu"), ALTERNATES)


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (LOOP, "(1)(2)" * 4),
        ("{{ m.content }}", "1\n2" * 4),
        ("{{ m.content if m.content is string else m.content[0].text }}", "1\n2" * 4),
        ("{{ m.content[0].text }}", "1\n2" * 4),
        (
            "{% if m.role == 'user' %}" + LOOP + "{% else %}{{ m.content | tojson }}{% endif %}",
            '"1\\n2"(1)(2)"1\\n2""1\\n2"',
        ),
    ],
)
def test_parts_go_to_the_roles_for_which_the_template_loops_over_them(turn, expected):
    assert render([each | {"content": TWO_PARTS} for each in chat("suat")], turn) == expected


def test_a_string_stays_one_for_a_template_that_reads_both():
    assert render(chat("u"), LOOP) == "0"


def test_parts_are_joined_if_the_template_would_print_them_in_a_later_turn():
    turn = f"{{% if loop.index < 5 %}}{LOOP}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    assert render([*chat("uaua"), {"role": "user", "content": TWO_PARTS}], turn) == "01231\n2"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "tool", "content": None}, "[t:]"),
        ({"role": "user"}, "[u:]"),
        ({"role": "user", "content": []}, "[u:]"),
        ({"role": "user", "content": ["a", {"type": "text", "text": None}]}, "[u:a]"),
        (
            {"role": "user", "content": [{"type": "text", "text": "a", "cache_control": {}}]},
            "[u:a]",
        ),
        ({"role": "assistant", "content": None, "refusal": "No"}, "[a:No]"),
        (
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, "b"]},
            "[a:a\nb]",
        ),
        ({"role": "tool", "content": [{"type": "tool_reference", "name": "f"}]}, "[t:f]"),
    ],
)
def test_every_shape_of_content(message, expected):
    assert render([message]) == expected


def test_a_part_keeps_its_other_fields_for_the_template():
    parts = [{"type": "input_text", "text": "a", "language": "de"}]
    turn = "{% for part in m.content %}{{ part.language }}{{ part.text }}{% endfor %}"
    assert render([{"role": "user", "content": parts}], turn) == "dea"


def test_an_image_needs_no_type():
    assert has_images([{"role": "user", "content": [{"image_url": "https://example.com/a.png"}]}])


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_under_both_names(key):
    turn = "{{ m.reasoning }}{{ m.reasoning_content }}"
    assert render([{"role": "assistant", key: "a"}], turn) == "aa"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"a": "\\ud83d\\ude42"}', "a=🙂"),
        ({"a": 1}, "a=1"),
        *((each, "") for each in ('{"a": "cut', "null", "[1]", "", None, 5, '{"a": "\\ud83d"}')),
        pytest.param("[" * 100_000, "", id="deep"),
    ],
)
def test_arguments_that_are_no_object_count_as_none(arguments, expected):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    turn = "{% for k, v in m.tool_calls[0].function.arguments | items %}{{ k }}={{ v }}{% endfor %}"
    assert render([{"role": "assistant", "tool_calls": [call]}], turn) == expected
