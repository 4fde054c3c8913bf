"""The Python API and `ferrule embed`, with a published model where its weights matter."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from ferrule import LLM, EngineArgs, PoolingParams
from ferrule.cli import main
from ferrule.frontend.startup import pin_revisions
from ferrule.models.config import ModelChoices, ModelConfig
from ferrule.models.pooling.detect import is_pooling_model
from ferrule.models.pooling.reading import read_recipe
from ferrule.models.pooling.recipe import PoolingChoices
from ferrule.text.batches import Tokenization, tokenize
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.source import ModelSource
from tests.pooling import tiny
from tests.pooling.tiny import MINILM, RAW, TEXTS, rows, unit

CUT = {"truncate_prompt_tokens": -1}
SETTINGS = "sentence_bert_config.json"


@pytest.fixture(scope="module")
def llm():
    with tiny.start(MINILM, max_num_batched_tokens=32) as llm:
        yield llm


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    tiny.save(folder := tmp_path_factory.mktemp("bert"), "bert")
    return folder


def test_a_published_model_agrees_with_transformers(llm):
    from transformers import AutoModel

    model, tokenizer = AutoModel.from_pretrained(MINILM), llm.get_tokenizer()
    texts = [*TEXTS, "word " * 300]
    options = {"truncation": True, "max_length": 256, "return_tensors": "pt"}
    with torch.no_grad():
        means = [model(**tokenizer(text, **options))[0][0].mean(0) for text in texts]
    outputs = llm.embed(texts, tokenization_kwargs=CUT)
    assert llm.model_config.max_model_len == 256
    assert np.abs([each.outputs.embedding for each in outputs] - unit(np.stack(means))).max() < 1e-5
    assert outputs[0].prompt_token_ids == [101, 7592, 2088, 102]
    with LLM(MINILM, device="cpu") as usual:
        assert (rows(usual.embed(TEXTS)) * rows(outputs[:-1])).sum(1).min() > 0.9999


def test_each_prompt_may_have_its_own_form_and_parameters(llm):
    (whole,) = rows(llm.encode("Hello world", RAW))
    ids = [101, 7592, 2088, 102]
    prompts = ["Hello world", {"prompt": "Hello world"}, ids, {"prompt_token_ids": ids}]
    params = [PoolingParams(), PoolingParams(dimensions=8), RAW, PoolingParams(normalize=True)]
    outputs = llm.embed(prompts, pooling_params=params)
    for output, expected in zip(
        outputs, (unit(whole), unit(whole[:8]), whole, unit(whole)), strict=True
    ):
        np.testing.assert_allclose(output.outputs.embedding, expected, atol=1e-6)
    assert llm.embed([]) == llm.score("why?", []) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: x.embed(["a"] * 99 + ["b " * 300]),
            r"prompts\[99\] \('b b .* 302 tokens.* is 256",
        ),
        (lambda x: x.score("a", ["b", "c " * 300]), r"data_2\[1\] .* truncate_prompt_tokens=-1"),
        (lambda x: x.embed(["a", "\ud800"]), r"prompts\[1\] is not valid Unicode"),
        (lambda x: x.embed(["a", None]), r"prompts\[1\] must be a string"),
        (lambda x: x.embed([[1], [30_522]]), r"prompts\[1\] has 30522"),
        (lambda x: x.embed([[1], []]), r"prompts\[1\] has no tokens"),
        (lambda x: x.embed("a", pooling_params=PoolingParams(dimensions=385)), "at most 384"),
        (lambda x: x.embed("a", tokenization_kwargs={"truncate_prompt_tokens": 1}), "at least 2"),
        (lambda x: x.embed("a", tokenization_kwargs={"truncate_prompt_tokens": 257}), "most 256"),
        (lambda x: x.score(["a", "b"], ["c"]), "data_1 has 2 texts and data_2 has 1"),
        (lambda x: x.classify("a"), "is 'embed', not 'classify'; use embed"),
        (lambda x: x.generate("a"), "is a pooling model, and generates no text; use embed"),
        (lambda x: x.chat([{"role": "user", "content": "a"}]), "generates no text"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing_behind(llm, call, message):
    before = llm.embed("fine")[0].outputs
    with pytest.raises(ValueError, match=message):
        call(llm)
    assert not llm.llm_engine._core.has_unfinished
    assert llm.embed("fine")[0].outputs == before


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_what_transformers_keeps(side, monkeypatch):
    wrapped, draw = tiny.tokenizer(), random.Random(0)
    monkeypatch.setattr(wrapped, "truncation_side", side)
    tokenizer = Tokenizer(wrapped)
    for _ in range(200):
        texts = [
            "".join(draw.choices("abcd", k=draw.randint(1, 12))) for _ in range(draw.randint(1, 2))
        ]
        limit = draw.randint(5, 20)
        expected = wrapped(*texts, truncation=True, max_length=limit, return_token_type_ids=True)
        how = Tokenization(limit=limit, keeps_end=side == "left")
        tokens = tokenize(tokenizer, [tuple(texts) if texts[1:] else texts[0]], "", how)
        assert tokens.token_ids.tolist() == expected["input_ids"]
        assert tokens.type_ids.tolist() == expected["token_type_ids"]


@pytest.mark.parametrize(
    ("config", "has_modules", "options", "runner"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, False, {}, "generate"),
        ({"architectures": ["Qwen3ForCausalLM"]}, True, {}, "pooling"),
        ({"architectures": ["Qwen3ForCausalLM"]}, True, {"runner": "generate"}, "generate"),
        ({"architectures": ["Qwen3ForCausalLM"]}, False, {"convert": "embed"}, "pooling"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, False, {}, "pooling"),
        ({"architectures": ["Qwen3Model"]}, False, {}, "pooling"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, False, {}, "generate"),
        ({"model_type": "chatglm", "architectures": ["ChatGLMModel"]}, False, {}, "generate"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, False, {}, "pooling"),
        ({"model_type": "bert", "is_decoder": True}, False, {}, "generate"),
    ],
)
def test_the_runner_is_detected(tmp_path, config, has_modules, options, runner):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | config))
    if has_modules:
        tiny.write_modules(tmp_path)
    assert pin_revisions(EngineArgs(str(tmp_path), **options)).runner == runner


def test_no_generator_of_transformers_is_taken_for_a_pooling_model(tmp_path):
    from transformers.models.auto import modeling_auto as auto

    generators = (
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    )
    source = ModelSource(str(tmp_path))
    for model_type, name in generators:
        config = {"model_type": model_type, "architectures": [name], "is_decoder": True}
        assert not is_pooling_model(source, config), config


@pytest.mark.parametrize(
    ("modules", "options", "message"),
    [
        ([], {"device": "static"}, "the static backend does not support pooling"),
        ([], {"tensor_parallel_size": 2}, "cannot run with tensor_parallel_size=2"),
        ([], {"max_model_len": 129}, "exceeds the model's context of 128"),
        ([], {"convert": "classify"}, "classifier.weight is missing"),
        ([("SpladePooling", {"a": 1})], {}, "has a SpladePooling in '1_SpladePooling'"),
        ([("Pooling", None)], {}, "whose config.json is missing"),
        ([], {"hf_overrides": {"auto_map": {"AutoModel": "own.Model"}}}, "code of its own"),
    ],
)
def test_what_cannot_run_is_refused_at_start_up(bert, modules, options, message):
    tiny.write_modules(bert, *modules)
    try:
        with pytest.raises(ValueError, match=message):
            tiny.start(bert, **options)
    finally:
        (bert / "modules.json").unlink()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"type": "own.Transformer", "path": ""}], "has a own.Transformer"),
        (SETTINGS, {"config_args": {"hidden_act": "relu"}}, "has hidden_act, which"),
        (SETTINGS, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        (SETTINGS, {"module_output_name": "sentence_embedding"}, "module_output_name"),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_not_ignored(tmp_path, name, content, message):
    tiny.write_modules(tmp_path)
    (tmp_path / name).write_text(json.dumps(content))
    config = ModelConfig("tiny", {}, ModelChoices(source=ModelSource(str(tmp_path))))
    with pytest.raises(ValueError, match=message):
        read_recipe(config, PoolingChoices("auto", {}))


def test_a_models_own_case_length_and_side_to_cut(bert, tmp_path):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    tiny.write_modules(tmp_path)
    settings = {"do_lower_case": True, "tokenizer_args": {"model_max_length": 9}}
    (tmp_path / SETTINGS).write_text(json.dumps({"max_seq_length": 99} | settings))
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation_side": "left"}))
    with tiny.start(tmp_path) as llm:
        (output,) = llm.embed("Cut this: ΩΣ<S>", tokenization_kwargs=CUT)
    assert tiny.tokenizer().decode(output.prompt_token_ids) == "<s>ωσ<s></s>"
    assert len(output.prompt_token_ids) == 9


def test_an_engine_in_one_process_needs_no_msgspec(bert):
    program = (
        "import sys; sys.modules['msgspec'] = None\n"
        "from ferrule import LLM\n"
        "LLM(sys.argv[1], device='cpu', skip_tokenizer_init=True).embed([5, 6])"
    )
    subprocess.run([sys.executable, "-c", program, bert], check=True)


@pytest.mark.parametrize("command", [["verify"], ["explain"], ["chat", "-m"]], ids=lambda x: x[0])
def test_commands_for_generators_refuse_it(bert, capsys, command):
    assert main([*command, str(bert), "--device=cpu"]) == 1
    assert "is a pooling model" in capsys.readouterr().err


def test_the_command_refuses_a_generator_before_it_loads(tmp_path, capsys):
    (config := tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert main(["embed", str(config), "-m", str(tmp_path)]) == 1
    assert "generates text; name an embedding model" in capsys.readouterr().err


def test_numbers_that_are_not_finite_are_an_error_for_their_text_alone(tmp_path):
    model, path = tiny.save(tmp_path, "bert"), tmp_path / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    tensors["embeddings.word_embeddings.weight"][tiny.tokenizer().encode("!")[1]] = torch.nan
    save_file(tensors, path)
    with tiny.start(tmp_path) as llm:
        with pytest.raises(ValueError, match=r"not finite for prompts\[1\] \('oh!'\)"):
            llm.embed(["fine", "oh!", "well"])
        np.testing.assert_allclose(
            rows(llm.embed("fine"))[0], tiny.forward(model, "fine").mean(0), atol=1e-4
        )


def test_the_command_embeds_each_line(llm, tmp_path, capsys):
    lines, source = ["Hello world", "", "東京\u2028x"], tmp_path / "lines.txt"
    source.write_text("".join(f"{line}\r\n" for line in lines), "utf-8-sig", newline="")
    expected, words = (
        rows(llm.embed(lines)),
        ["embed", str(source), "--dtype=float32", "--device=cpu"],
    )
    assert main([*words, "-o", str(target := tmp_path / "vectors.npy")]) == 0
    assert np.array_equal(np.load(target), expected)

    source.write_text("Hello world\n" + "word " * 300)
    assert main([*words, "-o", str(target)]) == 1
    assert "error: line 2 ('word " in (error := capsys.readouterr().err)
    assert "cut with --truncate" in error
    assert np.array_equal(np.load(target), expected)
    assert sorted(tmp_path.iterdir()) == [source, target]

    assert main([*words, "--truncate", "--dimensions=4"]) == 0
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (first["line"], second["line"]) == (1, 2)
    np.testing.assert_allclose(first["embedding"], unit(expected[0, :4]), atol=1e-6)


@pytest.mark.slow
def test_replicas_share_the_work_and_outlive_one_of_them(bert):
    texts = [f"{text} {index}" for index in range(40) for text in TEXTS]
    with tiny.start(bert) as llm:
        expected = rows(llm.embed(texts))
    others = set(psutil.Process().children())
    with tiny.start(bert, data_parallel_size=2, max_num_batched_tokens=64) as llm:
        assert np.array_equal(rows(llm.embed(texts)), expected)
        assert all(replica.stats.num_steps for replica in llm.llm_engine._core._replicas)
        first, second = set(psutil.Process().children()) - others
        os.kill(first.pid, signal.SIGKILL)
        assert np.array_equal(rows(llm.embed(texts)), expected)
        os.kill(second.pid, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="no replica is left"):
            llm.embed(texts)


@pytest.mark.slow
def test_a_worker_in_another_process_gives_the_same_rows_and_its_end_is_named(bert):
    options = {"pooler_config": {"pooling_type": "CLS"}, "max_num_batched_tokens": 64}
    with tiny.start(bert, **options) as llm:
        expected = rows(llm.embed(TEXTS * 9))
    others = set(psutil.Process().children())
    with tiny.start(bert, distributed_executor_backend="mp", **options) as llm:
        assert np.array_equal(rows(llm.embed(TEXTS * 9)), expected)
        (worker,) = set(psutil.Process().children()) - others
        worker.kill()
        with pytest.raises(RuntimeError, match=rf"rank 0 \(process {worker.pid}\) was killed"):
            llm.embed(TEXTS)
