"""`ferrule chat` as its context fills, with an engine of its own and with a server."""

import io
import json
import sys

import pytest

from ferrule.cli import main
from ferrule.frontend.inputs import InputProcessor
from tests.support.scripted_server import event, scripted_server
from tests.support.server import serve
from tests.support.text import sentencepiece_tokenizer, write_tiny_model

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.fixture
def chat(monkeypatch):
    def run(lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return main(["chat", *map(str, flags)])

    return run


def says(*pieces, finish_reason="stop", key="content"):
    deltas = [event(choices=[{"delta": {key: piece}}]) for piece in pieces]
    end = event(choices=[{"delta": {}, "finish_reason": finish_reason}])
    return b"".join(deltas) + end + b"data: [DONE]\n\n"


def contents(body):
    return "".join(message["content"] for message in body["messages"])


def test_the_older_half_goes_when_the_server_finds_the_context_full(chat, capsys, caplog):
    def script(body):
        if len(body["messages"]) > 8:
            message = "This model's maximum context length is 8 tokens"
            return 400, json.dumps({"error": {"message": message}}).encode()
        return 200, says(body["messages"][-1]["content"].upper())

    with scripted_server(script) as server:
        flags = ["--url", f"{server.url}/v1", "--system=:", "--api-key=k", "--top-k=2", "--seed=1"]
        assert chat("abcdef", *flags) == 0
    expected = [":a", ":aAb", ":aAbBc", ":aAbBcCd", ":aAbBcCdDe", ":cCdDe", ":cCdDeEf"]
    assert list(map(contents, server.bodies)) == expected
    assert {(b["model"], b["top_k"], b["seed"]) for b in server.bodies} == {("first", 2, 1)}
    assert {key for _, key in server.seen} == {"Bearer k"}
    assert capsys.readouterr().out.split() == list("ABCDEF")
    assert caplog.text.count("the 2 oldest turns are forgotten") == 1


def test_only_the_answers_text_reaches_stdout_and_the_history(chat, capsys):
    reply = says("hm", key="reasoning", finish_reason=None) + says("a\x1b[2J", "\tb")
    with scripted_server(lambda _: (200, reply)) as server:
        assert chat("12", "--url", server.url, "--model-name=second") == 0
    out, err = capsys.readouterr()
    assert (out, err) == ("a[2J\tb\n" * 2, "hm" * 2)
    assert (server.bodies[1]["model"], contents(server.bodies[1])) == ("second", "1a\x1b[2J\tb2")


@pytest.mark.parametrize(
    ("reply", "flags", "error"),
    [
        ((400, b'{"error": {"message": "maximum context length"}}'), [], "context length"),
        ((401, b'{"error": "Unauthorized"}'), [], "HTTP 401"),
        ((200, says("a", finish_reason=None)), [], "broke off"),
        ((200, event(error={"message": "it died"})), [], "it died"),
        ((200, b"data: [1]\n\n"), [], "error in the stream"),
        (None, ["--max-model-len=8"], "--max-model-len sets up an engine"),
        (None, ["--url=nonsense"], "--url must be"),
    ],
)
def test_a_failure_is_one_line(chat, capsys, reply, flags, error):
    with scripted_server(lambda _: reply) as server:
        assert chat("a", "--url", server.url, *flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert error in line


@pytest.fixture
def tiny(tmp_path):
    sentencepiece_tokenizer().wrapped.save_pretrained(write_tiny_model(tmp_path))
    return ["--model", tmp_path, "--load-format=dummy", "--chat-template", TEMPLATE]


SAMPLING = ["--temperature=0", "--max-tokens=3", "--ignore-eos", "--system=Hi"]
TURNS = [f"turn {index}" for index in range(12)]


def test_a_long_chat_with_a_server_goes_as_with_an_engine_of_its_own(chat, tiny, capsys, caplog):
    assert chat(TURNS, *tiny, "--device=cpu", *SAMPLING) == 0
    answers, forgotten = capsys.readouterr().out, caplog.text.count("are forgotten")
    assert forgotten > 1
    with serve(*tiny) as server:
        assert chat(TURNS, "--url", server.url, *SAMPLING) == 0
    assert capsys.readouterr().out.count("\n") == answers.count("\n") >= len(TURNS)
    assert caplog.text.count("are forgotten") == 2 * forgotten


def test_a_long_message_pushes_old_turns_out_and_never_the_system_message(chat, tiny, monkeypatch):
    def spy(self, messages, render=InputProcessor.chat):
        seen.append([message["role"] for message in messages])
        return render(self, messages)

    seen = []
    monkeypatch.setattr(InputProcessor, "chat", spy)
    assert chat(["a", "b" * 100], *tiny, "--device=cpu", *SAMPLING) == 0
    assert seen[1:] == [["system", "user", "assistant", "user"], ["system", "user"]]
