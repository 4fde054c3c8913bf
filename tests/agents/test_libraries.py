"""Each library, on its defaults, answers two questions with a tool call each.

`./run nox -s agents` installs them and runs this.
"""

import asyncio
import json
from importlib.util import find_spec

import pytest

from tests.support.scripted import ANSWER

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("pydantic_ai"), reason="run it with `nox -s agents`"),
    pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"]),
]

QUESTIONS = ["What is 17 + 25?", "Are you sure?"]
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "parameters": NUMBERS}


@pytest.fixture(scope="module")
def run():
    """One event loop for all, as the libraries keep their connections."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def add(server):
    """The tool. It must have run once a question, and the server has had no complaint."""
    calls, log_before = [], server.log()

    def add(a: int, b: int) -> str:
        """Add two numbers."""
        calls.append((a, b))
        return str(a + b)

    yield add
    assert calls == [(17, 25)] * len(QUESTIONS)
    log = server.log().removeprefix(log_before)
    assert log.count('HTTP/1.1" 200') == 2 * len(QUESTIONS)
    warnings = [line for line in log.splitlines() if "WARNING" in line]
    assert [line for line in warnings if "no thread is kept" not in line] == []


def test_openai_chat_completions(add, streams):
    from openai import OpenAI

    completions, messages = OpenAI().chat.completions, []

    def ask():
        fields = {
            "model": "tiny",
            "messages": messages,
            "tools": [{"type": "function", "function": ADD}],
        }
        if not streams:
            return completions.create(**fields).choices[0].message
        with completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0].message

    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        messages.append(ask())
        (call,) = messages[-1].tool_calls
        result = add(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        messages.append(ask())
        assert messages[-1].content == ANSWER


def test_openai_responses(add, streams):
    from openai import OpenAI, omit

    responses, last = OpenAI().responses, None

    def ask(given):
        fields = {"model": "tiny", "input": given, "tools": [{"type": "function"} | ADD]}
        fields["previous_response_id"] = last.id if last else omit
        if not streams:
            return responses.create(**fields)
        with responses.stream(**fields) as stream:
            return stream.get_final_response()

    for question in QUESTIONS:
        call = (last := ask(question)).output[-1]
        result = {"call_id": call.call_id, "output": add(**json.loads(call.arguments))}
        last = ask([{"type": "function_call_output"} | result])
        assert last.output_text == ANSWER


def test_anthropic(add, streams):
    from anthropic import Anthropic, beta_tool

    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        runner = Anthropic().beta.messages.tool_runner(
            model="tiny", max_tokens=1024, messages=messages, tools=[beta_tool(add)], stream=streams
        )
        for step in runner:
            reply = step.get_final_message() if streams else step
            messages.append({"role": "assistant", "content": reply.content})
            messages += filter(None, [runner.generate_tool_call_response()])
        assert reply.content[0].text == ANSWER


def test_openai_agents(add, run, streams):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    async def main():
        agent, items = (
            Agent("Adder", instructions="Add.", model="tiny", tools=[function_tool(add)]),
            [],
        )
        for question in QUESTIONS:
            items.append({"role": "user", "content": question})
            if streams:
                result = Runner.run_streamed(agent, items)
                assert [event async for event in result.stream_events()]
            else:
                result = await Runner.run(agent, items)
            assert result.final_output == ANSWER
            items = result.to_input_list()

    set_tracing_disabled(True)
    run(main())


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(add, run, streams, provider):
    from pydantic_ai import Agent

    async def main():
        agent = Agent(f"{provider}:tiny", instructions="Add.", tools=[add])
        history, seen = [], []

        async def read(_, events):
            seen.extend([event async for event in events])

        for question in QUESTIONS:
            handler = read if streams else None
            result = await agent.run(
                question, message_history=history, event_stream_handler=handler
            )
            assert result.output == ANSWER
            history = result.all_messages()
        assert bool(seen) == streams

    run(main())


@pytest.mark.parametrize(
    ("provider", "options"),
    [("openai", {}), ("openai", {"use_responses_api": True}), ("anthropic", {})],
    ids=["chat", "responses", "anthropic"],
)
def test_langchain(add, streams, provider, options):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    agent = create_agent(
        init_chat_model(f"{provider}:tiny", **options), [add], system_prompt="Add."
    )
    messages = []
    for question in QUESTIONS:
        state = {"messages": [*messages, {"role": "user", "content": question}]}
        if streams:
            parts = list(agent.stream(state, stream_mode=["messages", "values"]))
            assert len(parts) > 10
            messages = [state for mode, state in parts if mode == "values"][-1]["messages"]
        else:
            messages = agent.invoke(state)["messages"]
        assert messages[-1].text == ANSWER
