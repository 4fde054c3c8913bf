"""Formats are found from templates that no model has, and each known one reads what it allows."""

import random

import jsonschema
import pytest

from ferrule.text.chat import render_chat
from ferrule.text.checks import InputError
from ferrule.text.replies.known import FORMATS, TOOL_CALL_PARSERS
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.replies.thinking import Thinking
from tests.tools import rig

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
COMMA = "{{ '' if loop.last else ', ' }}"


def each_argument(text):
    return "{% for k, v in c.function.arguments | items %}" + text + "{% endfor %}"


def template(call, opening="", closing="", *, begins=""):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.reasoning %}<ponder>{{ m.reasoning }}</ponder>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + opening + "{% for c in m.tool_calls %}" + call + "{% endfor %}"
        + closing + "{% endif %}<|over|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + begins + "{% endif %}"
    )  # fmt: skip


TEMPLATES = {
    "one object": template(f'<act>{{"tool": "{NAME}", "with": {ARGUMENTS}}}</act>\n'),
    "a list": template(
        f'{{"name": "{NAME}", "input": {ARGUMENTS}}}{COMMA}', "<|do|>[", "]<|done|>"
    ),
    "a name first": template(f"<|run|>{{{{ c.id }}}}<|as|>{NAME}<|on|>{ARGUMENTS}<|ran|>"),
    "arguments as text": template(f"<run {NAME}>{{{{ '' + c.function.arguments }}}}</run>"),
    "tags": template(
        f'<use tool="{NAME}">\n'
        + each_argument(f'<set key="{{{{ k }}}}">\n{VALUE}\n</set>\n')
        + "</use>\n",
        "<uses>\n",
        "</uses>",
        begins="<ponder>",
    ),
    "typed tags": template(
        f"<go>{NAME}"
        + each_argument(f'<is k="{{{{ k }}}}" text="{{{{ (v is string) | lower }}}}">{VALUE}</is>')
        + "</go>"
    ),
    "python": template(
        f"{NAME}(" + each_argument("{{ k }}={{ v | tojson }}" + COMMA) + ")" + COMMA,
        "<|py|>",
        "<|yp|>",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_gives_its_calls_and_reasoning_back(name):
    model = rig.Model(TEMPLATES[name])
    assert model.format.calls not in [each.calls for each in FORMATS]
    assert model.format.reasoning == ("<ponder>", "</ponder>")
    rig.check_calls_come_back(model)
    rig.check_reasoning_comes_back(model)


@pytest.mark.parametrize("name", ["a list", "tags", "python"])
def test_its_grammars_take_its_calls_and_make_only_valid_ones(name, matchers):
    model = rig.Model(TEMPLATES[name], has_special_markers=name != "tags")
    rig.check_grammars(model, rig.Masks(matchers, model.tokenizer))


@pytest.fixture(scope="module")
def plain():
    return rig.Model("{{ messages[-1].content }}")


NAMED = {format.calls: name for name, format in TOOL_CALL_PARSERS.items() if format}


@pytest.mark.parametrize("parser", NAMED.values())
def test_each_parser_reads_what_its_grammar_allows(parser, plain, matchers):
    plain.model_format = ModelFormat.of(plain.tokenizer, None, parser)
    plain.format = plain.model_format.format
    grammar = plain.grammar(
        Thinking.OVER, {"edit": rig.SCHEMAS["edit"]}, is_parallel=False
    ).forced()
    sentences = rig.Masks(matchers, plain.tokenizer).sentences(grammar, 3)
    assert sentences
    for sentence in sentences:
        _, text, calls = rig.parse([sentence], plain.format)
        ((name, arguments),) = rig.loaded(calls)
        assert (text.strip(), name) == ("", "edit"), sentence
        jsonschema.validate(arguments, rig.SCHEMAS["edit"])


@pytest.mark.parametrize("count", [6, pytest.param(1500, marks=pytest.mark.slow)])
def test_damaged_replies_parse_alike_in_every_format(count):
    rng = random.Random(0)
    for format in FORMATS:
        for _ in range(count):
            call = rng.choice(format.calls)
            before, after = (getattr(call.arguments, name, "") for name in ("before", "after"))
            value = rng.choice(['{"name": "edit", "arguments": {"a": 1}}', "'a'", "[1, (2,)]", "7"])
            parts = [*(format.reasoning or ()), format.restart, call.opening, call.head]
            parts += [
                before,
                value,
                after,
                call.tail,
                call.separator or "",
                call.head,
                call.closing,
            ]
            junk = [*parts, *(format.text or ()), *"{}[]()\"',:\\< \n"]
            for _ in range(rng.randrange(4)):
                parts[rng.randrange(len(parts))] = "".join(rng.choices(junk, k=rng.randrange(3)))
            text = "".join(parts).replace("{name}", "edit")
            text = text.replace("{key}", rng.choice(["mode", "level", "other"]))
            text = text[: rng.randrange(2 * len(text) + 1)].replace("{any}", "0")
            settings = format, rng.choice(list(Thinking))
            assert rig.parse([*text, ""], *settings) == rig.parse([text], *settings), text


def test_references_may_point_anywhere_in_a_tools_schema(plain, matchers):
    tree = {"type": "object", "additionalProperties": False, "required": ["size"]}
    tree["properties"] = {
        "size": {"const": 1},
        "same": {"$ref": "#/properties/size"},
        "next": {"$ref": "#"},
    }
    plain.model_format = ModelFormat.of(plain.tokenizer, None, "pythonic")
    plain.format = plain.model_format.format
    grammar, masks = (
        plain.grammar(Thinking.OVER, {"f": tree}).free(),
        rig.Masks(matchers, plain.tokenizer),
    )
    assert masks.accepts(grammar, '[f(size=1, same=1, next={"size": 1})]')
    assert masks.accepts(grammar, "[g(size=2)] is no call")
    assert not masks.accepts(grammar, '[f(size=1, next={"size": 2})]')


def test_a_named_parser_wins_over_the_template_but_for_its_variants():
    parameters = each_argument(f"<parameter={{{{ k }}}}>{VALUE}</parameter>")
    compact = template(f"<tool_call><function={NAME}>{parameters}</function></tool_call>")
    assert rig.Model(compact, parser="hermes").format.calls == TOOL_CALL_PARSERS["hermes"].calls
    assert rig.Model(compact, parser="mimo").format == rig.Model(compact, parser="hf").format
    with pytest.raises(InputError, match="shows no tool calls"):
        rig.Model("{{ messages[-1].content }}", parser="hf")
    assert not ModelFormat.of(rig.byte_tokenizer(compact), None, None, "none").format.reasoning


def test_a_template_may_only_name_its_markers_or_demand_short_ids():
    told = "Answer in <tool_call></tool_call>. {{ tools }}{{ messages[-1].content }}"
    assert rig.Model(told).format.calls == TOOL_CALL_PARSERS["hermes"].calls
    refusal = "{{ raise_exception('id') if c.id | length != 9 }}"
    assert rig.Model(template(f"{refusal}<run {NAME}>{ARGUMENTS}</run>")).format.call_ids == "short"


def test_a_template_that_insists_on_reasoning_gets_some():
    source = "{{ messages[1].reasoning_content + '|' }}"
    messages = [rig.QUESTION, {"role": "assistant", "content": "a"}, rig.QUESTION]
    assert render_chat(messages, rig.byte_tokenizer(source))["prompt"] == "|"
