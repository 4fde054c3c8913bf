import codecs
import json
import os
import signal

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from ferrule import LLM, SamplingParams
from ferrule.server.service import Service
from tests.batch.lines import TEMPLATE, choice, line
from tests.support.hub import PYTHIA_14M, model_folder

TEXT = "天空 caf\u00e9 \u2028 🙂"


def test_a_caller_that_goes_on_keeps_its_signal_handlers(batch):
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = list(map(signal.getsignal, numbers))
    assert batch.run([line("only", prompt="Hi", max_tokens=1)]) == 0
    assert list(map(signal.getsignal, numbers)) == before
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_rows_are_openais_in_the_inputs_order_with_the_python_apis_text(batch):
    messages = [{"role": "user", "content": TEXT}]
    slow = line("slow", prompt="Once upon a time", max_tokens=40)
    assert batch.run([slow, line("chat", "/v1/chat/completions", messages=messages)]) == 0
    rows = batch.rows()
    summary = [(row["custom_id"], row["response"]["status_code"], row["error"]) for row in rows]
    assert summary == [("slow", 200, None), ("chat", 200, None)]
    completion = Completion.model_validate(rows[0]["response"]["body"])
    chat = ChatCompletion.model_validate(rows[1]["response"]["body"])

    with LLM(model_folder(PYTHIA_14M), device="cpu", dtype="float32", max_model_len=256) as llm:
        (story,) = llm.generate("Once upon a time", SamplingParams(temperature=0, max_tokens=40))
        greedy = SamplingParams(temperature=0, max_tokens=3)
        (answer,) = llm.chat(messages, greedy, chat_template=TEMPLATE)
    assert completion.choices[0].text == story.outputs[0].text
    assert chat.choices[0].message.content == answer.outputs[0].text


def test_a_bad_line_gets_a_row_with_its_number_and_the_rest_run(batch):
    bad = [
        ('{"custom_id": "torn", ', None, "not valid JSON"),
        ("[1, 2]", None, "must be a JSON object"),
        ("[" * 500, None, "nests"),
        ('{"url": "/v1/completions", "body": {}}', None, "custom_id must be"),
        ('{"custom_id": 7, "url": "/v1/completions", "body": {}}', None, "custom_id must be"),
        ('{"custom_id": "no body", "url": "/v1/completions"}', "no body", "body must be"),
        (line("verb").replace("POST", "GET"), "verb", "method must be"),
        (line("route", "/v1/embeddings"), "route", "/v1/embeddings"),
        (line("model", prompt="a", model="other"), "model", "does not exist"),
        (line("stream", prompt="a", stream=True), "stream", "stream"),
        (line("value", prompt="a", top_p=7), "value", "top_p"),
        (line("long", prompt="a " * 300), "long", "maximum context length"),
        (line("huge", prompt="a" * 5000), None, "--max-body-bytes"),
        (line("latin", prompt="caf\udce9"), None, "UTF-8"),
        (line("first", prompt="again"), None, "'first' is that of line 1"),
    ]
    lines = [line("first"), "", *(text for text, _, _ in bad), line("last")]
    data = "\n".join(lines).encode(errors="surrogateescape")
    assert batch.run(data, "--max-body-bytes=1000") == 0
    first, *errors, last = batch.rows()
    assert (first["custom_id"], first["error"]) == ("first", None)
    assert (last["custom_id"], last["error"]) == ("last", None)
    for number, (row, (_, custom_id, words)) in enumerate(zip(errors, bad, strict=True), start=3):
        assert (row["custom_id"], row["error"]["line"]) == (custom_id, number)
        assert row["error"]["message"].startswith(f"line {number}: ")
        assert words in row["error"]["message"]
    assert len({row["id"] for row in batch.rows()}) == len(bad) + 2


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\n \t\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(batch, encoding, line_end):
    lines = [line(TEXT, prompt=TEXT, echo=True), line("second")]
    assert batch.run((line_end + line_end.join(lines)).encode(encoding)) == 0
    first, second = batch.rows()
    assert (first["custom_id"], second["custom_id"], second["error"]) == (TEXT, "second", None)
    assert choice(first)["text"].startswith(TEXT)


@pytest.mark.parametrize("method", ["post", "Post", None])
def test_the_method_may_be_in_any_case(batch, method):
    assert batch.run([json.dumps(json.loads(line("a")) | {"method": method})]) == 0
    assert batch.rows()[0]["error"] is None


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda items: json.dumps(items, indent=2), id="indented array"),
        pytest.param(json.dumps, id="array on one line"),
        pytest.param(lambda items: "".join(json.dumps(i, indent=2) for i in items), id="jq"),
        pytest.param(
            lambda items: "[" + "".join(f"{json.dumps(i)},\n" for i in items) + "]", id="by hand"
        ),
    ],
)
def test_json_that_spans_lines_is_read_item_by_item(batch, save):
    lines = [line("a", prompt='], {"\n'), '{"custom_id": "no url"}', line(TEXT), line("a")]
    batch.run(lines)
    expected = batch.rows()
    assert batch.run(save(list(map(json.loads, lines))).encode("utf-16")) == 0
    rows = batch.rows()
    assert (rows[::2], len(batch.starts)) == (expected[::2], 1)
    assert rows[1]["error"]["message"].startswith("item 2: url must be")
    assert rows[3]["error"]["message"].startswith("item 4: custom_id 'a' is that of item 1")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (f"[\n{line('a')},\n{line('b')[:-1]}\n]".encode(), "line 4 column 1"),
        (f"[\n{line('a')},\n".encode(), "line 3 column 1"),
        (b'[{"a": ' + b"[" * 100_000, "is not valid JSON"),
        (line("a").encode("utf-16")[:-1], "is not text"),
    ],
    ids=["broken", "cut-off", "bottomless", "half a character"],
)
def test_a_file_that_cannot_be_divided_is_one_error(batch, capsys, data, words):
    assert batch.run(data) == 1
    assert words in capsys.readouterr().err
    assert (batch.rows(), batch.starts) == ([], [])


def test_joined_files_and_pipes_are_read(batch):
    reader, writer = os.pipe()
    os.write(writer, b"".join(codecs.BOM_UTF8 + f"{line(name)}\n".encode() for name in "ab"))
    os.close(writer)
    assert batch.run(None, "-i", f"/dev/fd/{reader}") == 0
    os.close(reader)
    assert [(row["custom_id"], row["error"]) for row in batch.rows()] == [("a", None), ("b", None)]


@pytest.mark.parametrize(("lines", "status"), [([], 0), (["nonsense"], 1)])
def test_a_file_with_no_request_loads_no_model(batch, lines, status):
    assert batch.run(lines) == status
    assert (len(batch.rows()), batch.starts) == (len(lines), [])


def test_twice_the_engines_batch_is_held_and_no_more(batch, engine, monkeypatch):
    reply, open_now, counts = Service.reply, set(), []

    async def counted_reply(service, path, body):
        open_now.add(body["prompt"])
        counts.append(len(open_now))
        try:
            return await reply(service, path, body)
        finally:
            open_now.remove(body["prompt"])

    monkeypatch.setattr(Service, "reply", counted_reply)
    assert batch.run([line(str(number)) for number in range(50)]) == 0
    assert (len(counts), max(counts)) == (50, 2 * engine.max_num_seqs)
