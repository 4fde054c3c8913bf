"""vLLM's arguments, in Python and as flags: each is obeyed, not needed, or refused."""

import argparse
import json
import shlex
import warnings
from dataclasses import asdict, fields, replace

import pytest

from ferrule import LLM, AsyncEngineArgs, EngineArgs
from ferrule.api.vllm_args import LISTS, NOT_NEEDED, OTHER_NAMES, SWITCHES, UNSUPPORTED
from ferrule.cli import make_parser
from ferrule.cli.serve import checked_args
from ferrule.server.args import ServerArgs
from ferrule.utils.argparse_utils import FlexibleArgumentParser

PARSER = make_parser()
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


def launch(line):
    """The engine's arguments and the server's, and the lines that the log gets."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        engine, server = checked_args(PARSER.parse_args(["serve", *shlex.split(line)]))
        replace(engine)  # as each process does that is handed them
    return engine, server, [str(each.message) for each in caught]


def test_the_flags_on_mistrals_model_cards_are_taken():
    args, _, _ = launch("--tokenizer_mode mistral --config_format mistral --load_format mistral")
    assert (args.tokenizer_mode, args.config_format, args.load_format) == ("mistral",) * 3


@pytest.mark.parametrize(
    "flags",
    [
        "--async-scheduling",
        "--no-async-scheduling",
        "--stream-interval 10",
        "--attention-backend FLASHINFER",
        "--mm-encoder-tp-mode data",
        "--mamba-cache-mode align --mamba-ssm-cache-dtype float32",
        """--compilation-config '{"mode": 3}' -cc.pass_config.fuse_rope_kvcache=True""",
        "--kernel_config.enable_flashinfer_autotune False",
        "-O3",
        "-O 1",
        "--cudagraph-capture-sizes 1 2 4 --seed 0",
        "--api-server-count 4",
        "--structured-outputs-config.backend xgrammar",
        "--enable-eplb",
        "--disable-access-log-for-endpoints /health,/metrics",
    ],
)
def test_a_flag_that_only_tunes_vllm_gets_one_line_and_changes_nothing(flags):
    engine, server, (line,) = launch(f"{flags} some/model")
    assert " is not needed: " in line
    assert (engine, server) == (AsyncEngineArgs("some/model"), ServerArgs())


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("-ep", {"enable_expert_parallel": True}),
        ("--language-model-only", {"limit_mm_per_prompt": {"image": 0}}),
        ("--limit-mm-per-prompt.image.count 2", {"limit_mm_per_prompt": {"image": 2}}),
        ("--limit-mm-per-prompt.video 0", {"limit_mm_per_prompt": {"video": 0}}),
        ("--spec-method ngram --spec-tokens 3", {"speculative_config": NGRAM}),
        ("-sc.method ngram -sc.num_speculative_tokens=3", {"speculative_config": NGRAM}),
        ("--reasoning-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("--structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("-dp 2 -dpl 2 -dpb ray", {"data_parallel_size": 2, "distributed_executor_backend": "ray"}),
        ("--kv-cache-dtype bfloat16", {"dtype": "bfloat16"}),
        ("--kv-cache-memory-bytes 1.5GiB", {"kv_cache_memory_bytes": 3 * 2**29}),
        ("--kv-cache-memory-bytes 2GB", {"kv_cache_memory_bytes": 2 * 10**9}),
        ("--max-model-len 8K --max-num-seqs 1k", {"max_model_len": 8192, "max_num_seqs": 1000}),
        ("--nnodes 1 -dcp 1 --no-enable-sleep-mode --tool-strict-level auto", {}),
        (
            """--hf-overrides.a.b 1 --hf_overrides '{"a": {"c": 2}}' --hf-overrides.d_e=x.y=z
            --hf-overrides.f+ p,q --hf-overrides.f+ r --hf-overrides.g False""",
            {
                "hf_overrides": {
                    "a": {"b": 1, "c": 2},
                    "d_e": "x.y=z",
                    "f": ["p", "q", "r"],
                    "g": False,
                }
            },
        ),
    ],
)
def test_another_spelling_is_obeyed_in_silence(flags, meant):
    assert launch(flags) == (AsyncEngineArgs(**meant), ServerArgs(), [])


def test_another_loader_of_the_same_files_is_ours():
    engine, _, (line,) = launch("--load-format fastsafetensors")
    assert (engine.load_format, "is not needed" in line) == ("safetensors", True)


def test_a_dotted_flag_changes_one_key_of_a_config_file(tmp_path):
    (path := tmp_path / "flags.yaml").write_text(json.dumps({"hf-overrides": {"a": 1, "b": 2}}))
    assert launch(f"--hf-overrides.b 3 --config {path}")[0].hf_overrides == {"a": 1, "b": 3}


def test_the_limit_on_queued_requests_is_the_servers():
    assert launch("--max-num-queued-reqs 7")[1].max_queued_requests == 7


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-transfer-config.kv_role kv_producer", "split prefill"),
        ("--logits-processors a.b:C", "custom logits processors"),
        ("--limit-mm-per-prompt.audio 1", "audio or video"),
        ("--video-pruning-rate 0.5", "audio or video"),
        ("--tokenizer-mode deepseek_v32", "chat renderer"),
        ("--attention-config.use_non_causal true", "not causal"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace"),
        ("--reasoning-config.reasoning_end_str Done", "reasoning_end_str"),
        ("--dtype float16 --kv-cache-dtype bfloat16", "the model's dtype"),
        ("--nnodes 2", "Ray spans machines"),
        ("-dp 4 -dpl 2", "started apart"),
        ("--data-parallel-rank 0", "started apart"),
        ("--headless", "each machine"),
        ("--ssl-ciphers HIGH", "TLS"),
    ],
)
def test_what_would_change_answers_or_promise_a_feature_is_refused(flags, cause):
    with pytest.raises(ValueError, match=cause):
        launch(flags)


def test_each_name_has_one_fate():
    own = [field.name for kind in (AsyncEngineArgs, ServerArgs) for field in fields(kind)]
    assert len({*own, *OTHER_NAMES}) == len(own) + len(OTHER_NAMES)
    assert {*SWITCHES.split(), *LISTS.split()} <= {*OTHER_NAMES}
    assert EngineArgs(**dict.fromkeys(OTHER_NAMES)) == EngineArgs()
    for name in UNSUPPORTED:
        with pytest.raises(ValueError, match=f"^{name}=.* does not support"):
            EngineArgs(**{name: "something"})
    with pytest.warns(FutureWarning) as caught:
        assert EngineArgs(**dict.fromkeys(NOT_NEEDED, 1)) == EngineArgs()
    assert len(caught) == len(NOT_NEEDED)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-parallel 2", "did you mean '--tensor-parallel-size'?"),
        ("--prot 1", "did you mean '--port'?"),
        ("--enable-omni", "unknown flag '--enable-omni' (see"),
        ("--disable-cascade-attn", "unknown flag '--disable-cascade-attn' (see"),
        ("--num-gpus 4", "unknown flag '--num-gpus' (see"),
        ("--port.a 1", "--port takes no JSON"),
        ("--hf-overrides.a", "and a value"),
        ("--hf-overrides..a 1", "a key after each dot"),
    ],
)
def test_a_bad_flag_gets_a_suggestion_only_if_it_is_a_near_miss(flags, message, capsys):
    with pytest.raises(SystemExit):
        launch(flags)
    assert message in capsys.readouterr().err


def test_a_prompt_may_begin_like_a_flag_of_vllms():
    for prompt in ("-no, it is not", "-cc.a b"):
        assert PARSER.parse_args(["generate", "--", prompt]).prompt == prompt
    assert PARSER.parse_args(["generate", "-rf is risky"]).prompt == "-rf is risky"


@pytest.mark.parametrize("name", ["task", "num_scheduler_steps", "guided_decoding_backend"])
def test_a_name_that_vllm_has_dropped_is_unknown(name):
    with pytest.raises(TypeError, match=f"unknown argument '{name}'"):
        EngineArgs(**{name: "auto"})


def test_help_gives_the_defaults_and_hides_what_decides_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    for command in ("serve", "generate"):
        with pytest.raises(SystemExit):
            PARSER.parse_args([command, "--help"])
    text = capsys.readouterr().out
    for shown in ("0.92", "8000", "127.0.0.1", "fcfs", "on", "off", "1024"):
        assert f"(default: {shown})" in text
    assert "--scheduling-policy" in text
    assert not any(hidden in text for hidden in ("--moe-backend", "None", "SUPPRESS"))


@pytest.mark.parametrize("kind", [argparse.ArgumentParser, FlexibleArgumentParser])
def test_a_script_gets_the_flags_beside_its_own(kind):
    parser = kind()
    parser.add_argument("-n", "--num_prompts", type=int)
    assert AsyncEngineArgs.add_cli_args(parser) is parser
    parser.add_argument("-m", "--mode")
    parser.set_defaults(model="my/model")
    line = "--num_prompts 3 -m x -tp 2 --no-enable-prefix-caching --language-model-only"
    args = parser.parse_args(line.split())
    assert (args.num_prompts, args.mode, args.gpu_memory_utilization) == (3, "x", 0.92)
    meant = AsyncEngineArgs(
        "my/model",
        tensor_parallel_size=2,
        enable_prefix_caching=False,
        limit_mm_per_prompt={"image": 0},
    )
    assert AsyncEngineArgs.from_cli_args(args) == meant
    keywords = {k: v for k, v in vars(args).items() if k not in ("num_prompts", "mode")}
    assert AsyncEngineArgs(**keywords) == meant


def test_scripts_pass_their_arguments_on_as_vllms_examples_do(monkeypatch):
    monkeypatch.setattr("ferrule.api.llm.LLMEngine", lambda args: args)
    args = EngineArgs("my/model", max_model_len=99)
    args.seed = 7
    for llm in (LLM(**vars(args)), LLM(**asdict(args)), LLM.from_engine_args(args)):
        assert llm.llm_engine == args
    with pytest.raises(AttributeError, match="did you mean 'max_model_len'"):
        args.max_model_length = 5
