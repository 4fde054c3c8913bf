"""Tool calls and reasoning, through the `openai` client and `run-batch`."""

import asyncio
import json
import re
import threading
from contextlib import nullcontext
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from ferrule import SamplingParams
from ferrule.cli import main
from ferrule.sampling_params import StructuredOutputsParams
from ferrule.text.schemas.check import Verdict
from ferrule.text.schemas.check_process import CheckProcess

pytestmark = pytest.mark.xdist_group("tools")

DIGIT = {"$ref": "#/$defs/digit"}
SCHEMAS = {
    "add": {
        "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
        "properties": {"a": DIGIT, "b": DIGIT},
        "required": ["a", "b"],
        "additionalProperties": False,
    },
    "now": {},
}
TOOLS = [{"type": "function", "function": {"name": k, "parameters": v}} for k, v in SCHEMAS.items()]
PARSERS = ["hermes", "llama3_json", "mistral"]
BOTH = [("add", '{"a": 1, "b": 25}'), ("now", "{}")]


def named(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


@pytest.fixture
def ask(connect):
    """The choices of a whole reply, which a stream must join to."""

    async def ask(parser, cue, **fields):
        request = {"model": "m", "messages": [{"role": "user", "content": cue}], "seed": 0}
        request["extra_body"] = {"tools": TOOLS, "max_tokens": 1000} | fields
        async with connect(parser) as client:
            whole = await client.chat.completions.create(**request)
            state = ChatCompletionStreamState()
            async for chunk in await client.chat.completions.create(**request, stream=True):
                state.handle_chunk(chunk)
        joined = state.current_completion_snapshot.choices
        assert list(map(summary, joined)) == list(map(summary, whole.choices))
        return whole.choices

    return lambda *words, **fields: asyncio.run(ask(*words, **fields))


@pytest.mark.parametrize(
    ("parser", "cue", "expected"),
    [
        ("hermes", "<|hermes|>", ("They want a sum.", "Wait.", BOTH, "tool_calls")),
        ("llama3_json", "<|llama3_json|>", (None, None, [("now", "{}")], "tool_calls")),
        ("mistral", "<|mistral|>", (None, None, [("now", "{}")], "tool_calls")),
        ("hermes", "<|plain|>", (None, "Just text", [], "stop")),
        ("hermes", "<think>", ("They want a sum.", "Wait.", BOTH, "tool_calls")),
        ("hermes", "</think>", (None, "\n\nWait.", BOTH, "tool_calls")),
    ],
)
def test_the_model_chooses(ask, parser, cue, expected):
    (choice,) = ask(parser, cue)
    assert summary(choice) == expected
    ids = {call.id for call in choice.message.tool_calls or ()}
    assert len(ids) == len(expected[2])
    assert all(re.fullmatch("[a-z0-9]{9}" if parser == "mistral" else "call_.+", x) for x in ids)


def test_a_reply_that_is_cut_off_is_the_same_streamed(ask):
    found = [summary(*ask("hermes", "<|hermes|>", max_tokens=count)) for count in range(1, 13)]
    assert {reason for *_, reason in found} == {"length"}
    assert found[6][1:3] == ("Wait.\n<tool", [])
    assert found[9][1:3] == ("Wait.", [("add", '{"a": 1, "b": 2')])


def test_calls_and_reasoning_can_be_left_out(ask):
    one = ask("hermes", "<|hermes|>", parallel_tool_calls=False, include_reasoning=False)
    assert summary(*one) == (None, "Wait.", BOTH[:1], "tool_calls")
    reasoning, content, calls, reason = summary(*ask("hermes", "<|hermes|>", tool_choice="none"))
    assert (reasoning, calls, reason) == ("They want a sum.", [], "stop")
    assert content.startswith('Wait.\n<tool_call>\n{"name": "add"')


@pytest.mark.parametrize("parser", [None, *PARSERS])
def test_required_calls_fit_their_schemas(ask, parser):
    def calls(reason="tool_calls", **fields):
        fields["bad_words"] = ["now", "{}"]  # these tokens would lead back into a script
        choices = [summary(each) for each in ask(parser, "</think>", n=20, **fields)]
        assert {(content, ending) for _, content, _, ending in choices} == {(None, reason)}
        for name, arguments in (call for choice in choices for call in choice[2]):
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
        return {tuple(name for name, _ in choice[2]) for choice in choices}

    assert max(map(len, calls(tool_choice="required"))) > 1
    assert calls(tool_choice="required", parallel_tool_calls=False) == {("add",), ("now",)}
    assert calls("stop", tool_choice={"type": "function", "function": {"name": "add"}}) == {
        ("add",)
    }


@pytest.mark.parametrize("cue", ["<|hermes|>", "<think>"])
def test_a_constraint_begins_after_the_thinking(ask, cue):
    (choice,) = ask(None, cue, tools=None, guided_choice=["yes"])
    assert summary(choice) == ("They want a sum.", "yes", [], "stop")
    (choice,) = ask("hermes", cue, tool_choice=TOOLS[1])
    assert summary(choice)[:2] == ("They want a sum.", None)
    assert json.loads(choice.message.tool_calls[0].function.arguments) == {}


@pytest.mark.parametrize("parser", PARSERS)
def test_with_a_response_format_the_model_either_calls_or_answers(ask, parser):
    answer = {"text": "<tool_call>[TOOL_CALLS]<|python_tag|>now{}"}
    schema = {"properties": {"text": {"const": answer["text"]}}, "required": ["text"]}
    schema |= {"type": "object", "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    choices = [summary(each) for each in ask(parser, "</think>", n=24, response_format=wanted)]
    assert {reason for *_, reason in choices} == {"stop", "tool_calls"}
    for _, content, calls, _ in choices:
        assert content is None if calls else json.loads(content) == answer


@pytest.mark.parametrize("draft", ["draft-04", "draft-07"])
def test_references_start_from_a_tools_own_schema_in_older_drafts(ask, draft):
    schema = json.loads(json.dumps(SCHEMAS["add"]).replace("$defs", "definitions"))
    tool = named("add", parameters={"$schema": f"http://json-schema.org/{draft}/schema#"} | schema)
    (choice,) = ask("hermes", "</think>", tools=[tool], tool_choice=tool)
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), schema)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_what_no_mask_enforces_is_checked_unless_the_tool_is_lenient(ask, parser):
    def call(**keywords):
        tool = named("add", parameters=SCHEMAS["add"] | keywords)
        (choice,) = ask(parser, "</think>", tools=[tool], tool_choice=tool, bad_words=["now", "{}"])
        jsonschema.validate(json.loads(summary(choice)[2][0][1]), SCHEMAS["add"])

    call(**{"not": {"required": ["c"]}})
    call(**{"not": {"required": ["a"]}, "x-guidance": {"lenient": True}})
    with pytest.raises(openai.InternalServerError, match=r"call of .*add.* fails its schema"):
        call(**{"not": {"required": ["a"]}})


def test_an_answer_is_checked_beside_tools_and_after_thinking(ask):
    schema = {"enum": ["a"], "not": {"const": "a"}}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    for tools in (None, TOOLS):
        with pytest.raises(openai.InternalServerError, match=r"fails its schema at \$: .*'a"):
            ask("hermes", "<think>", response_format=wanted, n=12, tools=tools)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_call", [False, True])
def test_a_bystander_is_answered_while_a_reply_is_checked(connect, monkeypatch, stream, is_call):
    has_begun, may_end, run = threading.Event(), threading.Event(), CheckProcess.run

    def held(process, check):
        has_begun.set()
        assert may_end.wait(30)
        return run(process, check)

    monkeypatch.setattr(CheckProcess, "run", held)
    schema = {"type": "object", "additionalProperties": False, "not": {"required": ["a"]}}
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    if is_call:
        wanted = {"tools": [named("now", parameters=schema)], "tool_choice": named("now")}

    async def finish_reason(client, cue, **fields):
        messages = [{"role": "user", "content": cue}]
        reply = await client.chat.completions.create(
            model="m", messages=messages, stream=stream, seed=0, extra_body=fields
        )
        return ([each async for each in reply][-1] if stream else reply).choices[0].finish_reason

    async def exchange():
        async with connect("hermes") as client:
            checked = asyncio.create_task(finish_reason(client, "</think>", **wanted))
            assert await asyncio.to_thread(has_begun.wait, 30)
            assert await finish_reason(client, "<|plain|>") == "stop"
            assert not checked.done()
            may_end.set()
            assert await checked == "stop"

    asyncio.run(exchange())


def test_a_request_can_be_aborted_while_it_is_checked(engine, monkeypatch):
    has_begun, may_end, checks = threading.Event(), threading.Event(), []

    def held(process, check):
        checks.append(check)
        has_begun.set()
        assert may_end.wait(30)
        return Verdict(None, 0)

    monkeypatch.setattr(CheckProcess, "run", held)
    wanted = StructuredOutputsParams(json={"enum": [1], "not": {"const": 2}})

    async def generate(request_id):
        params = SamplingParams(n=3, seed=0, max_tokens=100, structured_outputs=wanted)
        outputs = [each async for each in engine.generate("</think>", params, request_id)]
        return [sample.finish_reason for sample in outputs[-1].outputs]

    async def exchange():
        first = asyncio.create_task(generate("a"))
        assert await asyncio.to_thread(has_begun.wait, 30)
        await engine.abort("a")
        assert await first == ["abort"] * 3
        may_end.set()
        assert await generate("b") == ["stop"] * 3
        assert len(checks) == 1 + 3

    asyncio.run(exchange())


def test_a_strict_tool_is_enforced_once_its_call_opens(ask):
    strict = [named("add", parameters=SCHEMAS["add"], strict=True), TOOLS[1]]
    reasoning, content, calls, _ = summary(
        *ask("hermes", "<|strict|>", tools=strict, max_tokens=60)
    )
    assert (reasoning, content[:5], calls[0][0]) == (None, "Sure.", "add")
    jsonschema.validate(json.loads(calls[0][1]), SCHEMAS["add"])
    assert summary(*ask("hermes", "<|strict|>"))[2] == [("add", '{"a": "one"}')]
    assert summary(*ask("hermes", "<|plain|>", tools=strict))[1:] == ("Just text", [], "stop")


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "lfm2"])
def test_a_custom_tools_grammar_is_enforced(ask, parser):
    grammar = 'start: line+ "end"\nline: /["ab]/ LF\n%import common.LF'
    tool = named("run", format={"type": "grammar", "syntax": "lark", "definition": grammar})
    for choice in ask(parser, "</think>", tools=[tool], tool_choice=tool, n=4):
        assert re.fullmatch(r'(["ab]\n)+end', json.loads(summary(choice)[2][0][1])["input"])


def test_a_call_that_a_stop_string_cuts_is_not_finished(ask):
    (choice,) = ask("hermes", "<|hermes|>", stop=['"b"'])
    assert summary(choice)[2:] == ([("add", '{"a": 1, ')], "length")
    assert summary(*ask("hermes", "<|hermes|>", stop=["</tool_call>"]))[2:] == (
        BOTH[:1],
        "tool_calls",
    )


def test_a_stop_string_is_for_the_answer(ask):
    found = summary(*ask("hermes", "<|hermes|>", stop=["a", "\n"]))
    assert found == ("They want a sum.", "W", [], "stop")


@pytest.mark.parametrize("cue", ["<|hermes|>", "<think>"])
@pytest.mark.parametrize("fields", [{}, {"tools": [named("add", strict=True), TOOLS[1]]}])
def test_a_budget_ends_the_thinking(ask, cue, fields):
    for budget, thought in enumerate([None, "They want", "They want a sum.", "They want a sum."]):
        (choice,) = ask("hermes", cue, thinking_token_budget=budget, max_tokens=6, **fields)
        assert summary(choice)[0] == thought
        assert summary(choice)[1].startswith("Wait.")
    assert summary(*ask("hermes", "<|plain|>", thinking_token_budget=0))[1] == "Just text"


def test_usage_counts_the_reasoning(connect):
    async def counts(cue):
        request = {"model": "m", "messages": [{"role": "user", "content": cue}]}
        async with connect("hermes") as client:
            whole = await client.chat.completions.create(**request)
            options = {"stream": True, "stream_options": {"include_usage": True}}
            *_, last = [x async for x in await client.chat.completions.create(**request, **options)]
        details = (each.usage.completion_tokens_details for each in (whole, last))
        return {each.reasoning_tokens if each else 0 for each in details}

    assert asyncio.run(counts("<|hermes|>")) == {4}
    assert asyncio.run(counts("<|plain|>")) == {0}


def test_only_allowed_tools_are_called_and_the_prompt_has_all(ask, connect):
    def replies(cue, **fields):
        return list(map(summary, ask("hermes", cue, n=4, parallel_tool_calls=False, **fields)))

    async def prompt_ids(**fields):
        body = {"messages": [{"role": "user", "content": "a"}]} | fields
        async with connect("hermes") as client:
            chat = body | {"max_tokens": 1, "return_token_ids": True}
            reply = await client.post("/chat/completions", body=chat, cast_to=object)
            counted = await client.post(f"{client.base_url}../tokenize", body=body, cast_to=object)
        assert reply["prompt_token_ids"] == counted["tokens"]
        return counted["tokens"]

    required = replies("</think>", tool_choice=allowed("required", "now"))
    by_name = replies("</think>", tool_choice=named("now"))
    assert required == [(*reply[:3], "tool_calls") for reply in by_name]
    assert {name for _, _, calls, _ in required for name, _ in calls} == {"now"}
    assert replies("<|plain|>", tool_choice=allowed("auto", "now"))[0][1] == "Just text"
    narrowed = asyncio.run(prompt_ids(tools=TOOLS, tool_choice=allowed("auto", "now")))
    assert narrowed == asyncio.run(prompt_ids(tools=TOOLS))
    for name, expected in (("add", True), ("now", False)):
        cued_to_add = replies("<|strict|>", tool_choice=allowed("auto", name))
        assert {"add" in dict(calls) for _, _, calls, _ in cued_to_add} == {expected}


def test_the_clients_own_tools_are_parsed(connect):
    class Paint(pydantic.BaseModel):
        colour: Literal["red", "blue"]

    async def call():
        async with connect("hermes") as client:
            return await client.chat.completions.parse(
                model="m",
                messages=[{"role": "user", "content": "</think>"}],
                tools=[openai.pydantic_function_tool(Paint)],
                tool_choice="required",
            )

    message = asyncio.run(call()).choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Paint)


@pytest.mark.parametrize("parser", ["hermes", "mistral", "kimi_k2"])
def test_a_reply_and_its_results_go_back_through_the_template(ask, connect, parser):
    message = ask("hermes", "<|hermes|>", parallel_tool_calls=False)[0].message
    call_id = message.tool_calls[0].id
    earlier = message.model_dump(exclude={"reasoning_content"})
    messages = [earlier, {"role": "tool", "tool_call_id": call_id, "content": "=26"}]

    async def render():
        async with connect(parser) as client:
            body = {"messages": messages, "tools": TOOLS}
            client.base_url = client.base_url.join("/")
            body = await client.post("/tokenize", body=body, cast_to=object)
            return await client.post("/detokenize", body=body, cast_to=object)

    shown_id = {"hermes": call_id, "mistral": "[a-z0-9]{9}", "kimi_k2": "functions.add:0"}[parser]
    pattern = rf'add;now;They want a sum\.\(({shown_id}) add {{"a": 1, "b": 25}}\)Wait\.\1=26'
    assert re.fullmatch(pattern, asyncio.run(render())["prompt"])


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(named, names)]}}


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        ({"tool_choice": named("sub")}, "tool_choice", "one of 'add', 'now'"),
        ({"tool_choice": allowed("auto", "sub")}, "tool_choice", "one of 'add', 'now'"),
        ({"tool_choice": allowed("none", "add")}, "tool_choice", "one of 'auto', 'required'"),
        ({"tool_choice": allowed("required")}, "tool_choice", "needs tools"),
        ({"tool_choice": "required", "tools": []}, "tool_choice", "needs tools"),
        ({"tools": [{"type": "custom"}]}, "tools", "'function'"),
        ({"tools": [named("a"), named("a")]}, "tools", "unique"),
        ({"tools": [named("a b")]}, "tools", "letters"),
        ({"tools": [named("a", parameters=[1])]}, "tools", "a dict"),
        (
            {"tools": [named("a", strict=True, parameters={"not": {"$ref": "other.json"}})]},
            "tools",
            "other.json",
        ),
        ({"tools": [named("a", strict="yes")]}, "tools", "True or False"),
        (
            {
                "tools": [
                    named("a", format={"type": "grammar", "syntax": "lark", "definition": "a"})
                ]
            },
            "tools",
            "':' belongs",
        ),
        ({"guided_regex": "a"}, "guided_regex", "only if it asks for JSON"),
    ],
)
def test_bad_tools_are_refused_by_name(ask, fields, parameter, words):
    with pytest.raises(openai.BadRequestError, match=re.escape(words)) as caught:
        ask("mistral", "a", **fields)
    assert caught.value.body["param"] == parameter


def test_a_batch_has_calls_and_constraints(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.cli.batch.runner.AsyncLLMEngine", lambda _: nullcontext(engine))
    messages = [{"role": "user", "content": "<|hermes|>"}]
    bodies = [{"tools": TOOLS}, {"guided_regex": "[a"}, {"guided_choice": ["yes"]}]
    lines = [
        {"custom_id": str(i), "url": "/v1/chat/completions", "body": {"messages": messages} | body}
        for i, body in enumerate(bodies)
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, lines)))
    flags = "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    assert main(["run-batch", "-i", str(source), "-o", str(target), *flags.split()]) == 0
    called, bad, chosen = (json.loads(row)["response"] for row in target.read_text().splitlines())
    calls = called["body"]["choices"][0]["message"]["tool_calls"]
    assert [tuple(call["function"].values()) for call in calls] == BOTH
    assert bad["status_code"] == 400
    assert chosen["body"]["choices"][0]["message"]["content"] == "yes"


def test_the_async_engine_constrains_after_the_thinking(engine):
    async def generate():
        params = SamplingParams(structured_outputs={"choice": ["yes"]}, skip_special_tokens=False)
        return [output async for output in engine.generate("<think>", params, "a")][-1]

    assert re.fullmatch(r"They want a sum\.</think>\n*yes", asyncio.run(generate()).outputs[0].text)
