"""Flags, config files and JSON, with no server."""

import json
import random

import pytest

from ferrule.cli import main
from ferrule.server.bodies import measure_json, parse_json
from ferrule.server.errors import ApiError
from ferrule.server.protocol import ChatBody, read_body
from ferrule.text.chat import load_chat_template
from ferrule.text.files import read_text


@pytest.fixture
def parse(monkeypatch):
    def parse(*words):
        seen = []
        monkeypatch.setattr("ferrule.server.main.serve", lambda *args: seen.extend(args))
        main(["serve", *map(str, words)])
        return seen

    for name in ("FERRULE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return parse


def test_flags_as_vllm_spells_them(parse):
    engine, server = parse(
        *["m", "-tp", 1, "-pp", 1, "--max_model_len", "8k", "--max-num-batched-tokens=1.5K"],
        *["--no-enable-prefix-caching", "--served-model-name", "a", "b", "--api-key", "c", "d"],
    )
    assert (engine.model, engine.max_model_len, engine.max_num_batched_tokens) == ("m", 8000, 1536)
    assert (engine.enable_prefix_caching, engine.served_model_name) == (False, ["a", "b"])
    assert (server.host, server.port, server.api_key) == ("127.0.0.1", 8000, ["c", "d"])


@pytest.mark.parametrize("flag", ["--api-key", "--served-model-name"])
def test_a_model_that_a_list_swallowed_is_pointed_out(parse, caplog, flag):
    parse("m", flag, "secret", "b")
    assert "WARNING" not in caplog.text
    parse(flag, "secret", "m")
    assert f"{flag} takes all words after it" in caplog.text
    assert "secret" not in caplog.text


def test_a_key_comes_from_the_environment_unless_a_flag_gives_one(parse, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert parse()[1].api_key == ["theirs"]
    monkeypatch.setenv("FERRULE_API_KEY", "ours")
    assert (parse()[1].api_key, parse("--api-key", "flag")[1].api_key) == (["ours"], ["flag"])


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--tool-call-parser hermez", "'hermes'"),
        ("--reasoning-parser qwen", "'qwen3'"),
        ("--lora-modules a=b c=d", "--enable-lora"),
        ("--api-key=", "empty"),
        ("--ssl-keyfile key", "--ssl-certfile"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(parse, capsys, words, reason):
    assert parse(*words.split()) == []
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_read_the_same_however_they_were_saved(parse, tmp_path, encoding, newline):
    text = "\nmodel: 模型\n\nport: 9\nenable_prefix_caching: no\nhf-overrides:\n  a: 1\n"
    (path := tmp_path / "file").write_text(text, encoding=encoding, newline=newline)
    assert read_text(path, "it") == load_chat_template(str(path)) == text
    engine, server = parse("--config", path)
    assert (engine.model, engine.enable_prefix_caching) == ("模型", False)
    assert (engine.hf_overrides, server.port) == ({"a": 1}, 9)


def test_the_command_line_wins_over_the_file(parse, tmp_path):
    (path := tmp_path / "file").write_text("model: a\napi-key: [b]\nenforce-eager: true\nseed:\n")
    engine, server = parse("m", "--api-key", "c", "--no-enforce-eager", f"--config={path}")
    assert (engine.model, engine.enforce_eager, server.api_key) == ("m", False, ["c"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-model-length: 1", "did you mean 'max-model-len'"),
        ("- port", "name: value"),
        ("api-key: hidden\nport: [", "line 2"),
        ("port: many", "--port"),
        ("enforce-eager: perhaps", "True or False"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_one_line(parse, tmp_path, capsys, text, words):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        parse("--config", path)
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert "hidden" not in line


def test_json_depth_is_measured_whatever_its_strings_hold():
    draw = random.Random(0)

    def text():
        return "".join(draw.choices('[]{}",\\é', k=draw.randrange(6)))

    def nested(depth):
        if not depth:
            return text()
        items = [nested(depth - 1), nested(draw.randrange(depth))]
        return items if draw.random() < 0.5 else {f"{i}{text()}": x for i, x in enumerate(items)}

    for depth in draw.choices(range(1, 8), k=200):
        data = json.dumps(value := nested(depth), ensure_ascii=False)
        assert parse_json(data, depth) == value
        with pytest.raises(ApiError, match=f"nests {depth} deep"):
            parse_json(data, depth - 1)


def test_every_slip_of_one_character_in_a_fields_name_is_refused():
    for name in ("max_tokens", "guided_json", "stop", "use_beam_search"):
        for at in range(len(name) - 1):
            head, (a, b, *_), tail = name[:at], name[at:], name[at + 2 :]
            for slip in {head + x + tail for x in (a, b, b + a, a + "X", a + "X" + b)} - {name}:
                with pytest.raises(ValueError, match=f"{slip!r}; did you mean .*{name!r}"):
                    read_body({"messages": [], slip: 1}, ChatBody)
    with pytest.raises(ValueError, match="did you mean 'include_usage'"):
        read_body({"messages": [], "stream_options": {"include_usag": True}}, ChatBody)


@pytest.mark.parametrize(
    "fields",
    [
        {"max_token": 1, "max_tokens": 2},
        {"max_token": None},
        {"max_toke": 1, "keep_alive": "5m", "provider": {}, "": 1},
        {"top_a": 0.5, "models": ["a"], "k": 1, "speed": "fast"},
        {"stream_interval": 4, "session_id": "a", "watermarking": False},
    ],
)
def test_other_unknown_fields_pass(fields):
    assert read_body({"messages": []} | fields, ChatBody).max_tokens == fields.get("max_tokens")


@pytest.mark.parametrize("name", ["watermarking", "return_prompt_text", "return_weight_versions"])
def test_a_field_of_vllms_that_would_change_the_reply_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}=True needs"):
        read_body({"messages": [], name: True}, ChatBody)


def test_small_json_is_measured_as_large_is(monkeypatch):
    draw = random.Random(0)
    texts = [bytes(draw.choices(b'[[{{]}"",,\\a', k=draw.randint(0, 40))) for _ in range(2000)]
    small = list(map(measure_json, texts))
    monkeypatch.setattr("ferrule.server.bodies._FEW_MARKS", -1)
    monkeypatch.setattr("ferrule.server.bodies._FEW_BYTES", 0)
    assert list(map(measure_json, texts)) == small
    monkeypatch.setattr("ferrule.server.bodies._MARKS_AT_ONCE", 7)
    assert [measure_json(x).num_values for x in texts] == [x.num_values for x in small]
