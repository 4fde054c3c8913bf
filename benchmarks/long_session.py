"""The processor time that the server takes for a turn that adds 1,000 tokens to 100,000.

An agent with 20 tools sends its whole history each turn, to a real server whose device is a timer.
Each turn adds some reasoning, a call and its result. The time is the kernel's count for the front
end's process, so it includes HTTP, JSON, the template, tokenising and a reply of one token.
"""

import argparse
import json
import random
from contextlib import closing
from http.client import HTTPConnection

from front_end import ROUTES, cpu_seconds, fake_server

from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.cli.table import format_table

WORDS = 'def return self if in for import value name file\n ( ) = : , . < > " the of'.split(" ")  # noqa: SIM905
TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""


class Session:
    """One history, in the form of a route's protocol."""

    def __init__(self, route: str) -> None:
        self._route, self._draw = route, random.Random(route)
        self._turns = [{"role": "user", "content": self._text(50)}]
        fields = {f"field_{i}": {"type": "string", "description": self._text(15)} for i in range(5)}
        schema = {"type": "object", "properties": fields}
        self._tools = [(f"tool_{i}", self._text(80), schema) for i in range(20)]

    def add_turn(self) -> None:
        call_id, thought, result = f"call_{len(self._turns)}", self._text(100), self._text(780)
        arguments = {"field_0": self._text(40)}
        function = {"name": "tool_0", "arguments": json.dumps(arguments)}
        if self._route == "/v1/responses":
            self._turns += [
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": thought}]},
                {"type": "function_call", "call_id": call_id, **function},
                {"type": "function_call_output", "call_id": call_id, "output": result},
            ]
        elif self._route == "/v1/messages":
            thinking = {"type": "thinking", "thinking": thought, "signature": "-"}
            call = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
            self._turns += [
                {"role": "assistant", "content": [thinking, call]},
                {"role": "user", "content": [answer]},
            ]
        else:
            calls = [{"id": call_id, "type": "function", "function": function}]
            self._turns += [
                {"role": "assistant", "reasoning": thought, "tool_calls": calls},
                {"role": "tool", "tool_call_id": call_id, "content": result},
            ]

    def body(self) -> dict:
        key = "input_schema" if self._route == "/v1/messages" else "parameters"
        tools = [{"name": name, "description": about, key: x} for name, about, x in self._tools]
        if self._route == "/v1/responses":
            tools = [{"type": "function"} | tool for tool in tools]
            return {"input": self._turns, "tools": tools, "max_output_tokens": 1}
        if self._route == "/v1/chat/completions":
            tools = [{"type": "function", "function": tool} for tool in tools]
        return {"messages": self._turns, "tools": tools, "max_tokens": 1}

    def _text(self, num_words: int) -> str:
        return " ".join(self._draw.choices(WORDS, k=num_words))


def send(connection: HTTPConnection, route: str, session: Session) -> int:
    """Gives the prompt's tokens."""
    connection.request("POST", route, json.dumps(session.body()).encode())
    reply = json.loads(connection.getresponse().read())
    assert "usage" in reply, reply
    keys = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
    return sum(reply["usage"].get(key, 0) for key in keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="it lends its tokenizer")
    parser.add_argument("--chat-template", default=TEMPLATE, help="its text, or a file")
    parser.add_argument("--turns", type=int, default=40, choices=range(1, 51), metavar="N")
    args, flags = parser.parse_known_args()
    rows = []
    with (
        fake_server(args.model, 0, "--chat-template", args.chat_template, *flags) as (front, port),
        closing(HTTPConnection("127.0.0.1", port)) as connection,
    ):
        for route in ROUTES[1:]:
            session = Session(route)
            for _ in range(93 - args.turns // 2):
                session.add_turn()
            start = cpu_seconds(front)
            first, begun = send(connection, route, session), cpu_seconds(front)
            for _ in range(args.turns):
                session.add_turn()
                last = send(connection, route, session)
            seconds = begun - start, (cpu_seconds(front) - begun) / args.turns
            sizes = f"{(first + last) // 2:,}", f"{(last - first) // args.turns:,}"
            rows.append([route, *sizes, *(f"{1e3 * each:.1f}" for each in seconds)])
    print(
        format_table(["route", "mean tokens", "a turn adds", "first turn, ms", "later, ms"], rows)
    )


if __name__ == "__main__":
    main()
