"""The towers that take an image at its own resolution, and M-RoPE, against transformers."""

import json
import re
import shutil
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ferrule import SamplingParams
from ferrule.backend import Memory
from ferrule.cli import main
from ferrule.models.config import ModelChoices, ModelConfig
from ferrule.models.zoo import find_family
from ferrule.worker.images import _tiles
from tests.models.test_families import rewrite_tensors
from tests.support.logprobs import small_worker
from tests.vision import reference
from tests.vision.reference import assert_matches
from tests.vision.test_models import GREEDY, A, B, metric, prompt, run, start, tokens
from tests.vision.tiny import MISTRALS, QWEN_IMAGE, QWENS, ask, picture, save_native

pytestmark = [pytest.mark.xdist_group("native"), pytest.mark.devices("cpu")]

ONE_OF_EACH_TOWER = ["qwen3_5", "ministral3"]


def all_but(*quick):
    names = (*QWENS, *MISTRALS)
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in names]


def transpose_experts(folder):
    rewrite_tensors(
        folder, lambda all: {k: x.mT.contiguous() if x.ndim == 3 else x for k, x in all.items()}
    )


def spelt(name, text):
    return text.replace("@", QWEN_IMAGE if name in QWENS else "[IMG]")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_native(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def theirs(saved):
    return cache(lambda name: reference.Native(saved(name)))


@pytest.fixture(scope="module")
def ours(saved):
    with ExitStack() as engines:
        yield cache(lambda name: engines.enter_context(start(saved(name))))


def assert_all_match(llm, expected, name):
    """Chunks end inside images, and share their steps with others and with plain text."""
    cases = [("@What?", [A]), ("a@ and then @b", [B, A]), ("No image" * 5, []), ("ab@", [B])]
    cases = [(spelt(name, text), images) for text, images in cases]
    outputs = run(llm, *(prompt(text, *images) for text, images in cases))
    for output, (text, images) in zip(outputs, cases, strict=True):
        assert_matches(output, expected, text, images)


@pytest.mark.parametrize("name", all_but(*ONE_OF_EACH_TOWER, "qwen3_vl"))
def test_it_matches_transformers(ours, theirs, name):
    assert_all_match(ours(name), theirs(name), name)


@pytest.mark.gpu
def test_mrope_under_a_gpus_graphs(saved, theirs):
    with start(saved("qwen3_5"), device="cuda", gpu_memory_utilization=0.15) as llm:
        assert_all_match(llm, theirs("qwen3_5"), "qwen3_5")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "ministral3"])
def test_on_tritons_kernels(saved, theirs, name):
    from tests.triton.stand_ins import installed

    text, image = spelt(name, "@a"), picture(24, 16)
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=5)
    sizes = {"max_model_len": 32, "max_num_batched_tokens": 6, "max_num_seqs": 2}
    with installed("Interpreted") as device, start(saved(name), device=device, **sizes) as llm:
        (output,) = run(llm, prompt(text, image), params=params)
    assert_matches(output, theirs(name), text, [image])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl"])
@pytest.mark.parametrize(
    "options",
    [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 3}, {"deterministic": True}],
    ids=lambda options: next(iter(options)),
)
def test_with_other_features(saved, theirs, name, options):
    with start(saved(name), **options) as llm:
        assert_all_match(llm, theirs(name), name)


@pytest.mark.slow
def test_an_exported_step_reads_the_angles_that_were_written(saved, theirs):
    pytest.importorskip("ferrule_onnx")
    text, image = spelt("qwen3_vl", "a@b"), picture(40, 24)
    sizes = {"max_model_len": 32, "max_num_batched_tokens": 16, "max_num_seqs": 1}
    with start(saved("qwen3_vl"), device="onnx", **sizes) as llm:
        (output,) = run(llm, prompt(text, image))
    assert_matches(output, theirs("qwen3_vl"), text, [image])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "ministral3"])
def test_verify_shows_it_an_image(saved, theirs, monkeypatch, capsys, name, dtype):
    def inputs(self, prompt, template):
        """In place of the processor, which needs torchvision."""
        text = spelt(name, f"<s>user:@{prompt.text}<end_of_utterance>assistant:")
        return theirs(name).inputs(text, [prompt.image], add_special_tokens=False)

    monkeypatch.setattr("ferrule.cli.verify.reference.Reference.inputs", inputs)
    sizes = ["--max-tokens=3", "--max-num-batched-tokens=64", "--num-gpu-blocks-override=64"]
    status = main(["verify", str(saved(name)), "--device=cpu", f"--dtype={dtype}", *sizes])
    assert re.search(r"^6 +image .*, same", report := capsys.readouterr().out, re.M), report
    assert status == 0, report


@pytest.mark.slow
def test_drafts_are_checked_at_their_rotary_positions(saved, theirs):
    drafts = {"model": str(saved("qwen3_vl")), "num_speculative_tokens": 3}
    with start(saved("qwen3_vl"), speculative_config=drafts) as llm:
        assert_all_match(llm, theirs("qwen3_vl"), "qwen3_vl")
        assert metric(llm, "vllm:spec_decode_num_drafts")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "qwen3_vl_moe"])
def test_the_other_layout_of_a_checkpoint(saved, theirs, tmp_path, name):
    """Mistral's names as transformers has them today, and Qwen's experts as they are published."""
    folder = save_native(tmp_path, name, save_original_format=False)
    transpose_experts(folder)
    assert any(key.startswith("model.vis") for key in load_file(folder / "model.safetensors"))
    with start(folder) as llm:
        assert_all_match(llm, theirs(name), name)


@pytest.mark.parametrize("name", ONE_OF_EACH_TOWER)
def test_any_size_is_resized_as_in_transformers(ours, theirs, name):
    reader, expected = ours(name).llm_engine._inputs.images, theirs(name)
    for width, height, bound in np.random.default_rng(0).integers(2, 57, (40, 3)).tolist():
        image = picture(2 * width, 2 * height)
        size = {"longest_edge": bound}
        if name in QWENS:
            size = {"shortest_edge": 20 * bound, "longest_edge": 60 * bound}
        if min(image.size) * bound < max(image.size):  # transformers makes it 0 pixels wide
            continue
        inputs = expected.inputs(spelt(name, "@"), [image], size=size)
        given = np.array(expected.tokenizer(spelt(name, "@")).input_ids, np.int32)
        token_ids, (waiting,) = reader.insert(given, [image], {"size": size}, None)
        assert token_ids.tolist() == inputs["input_ids"][0].tolist()
        shape = 4 * inputs["image_grid_thw"][0, 1:] if name in QWENS else inputs["image_sizes"][0]
        assert list(_tiles(waiting).shape[:2]) == list(map(int, shape))


@pytest.mark.parametrize("name", ONE_OF_EACH_TOWER)
def test_a_chat_and_its_next_turn(ours, theirs, name):
    """The hit ends past one image, and before another."""
    first = ask("Is ", A, f" like {spelt(name, '@')}?" + "z" * 20)
    second = [*first, {"role": "assistant", "content": "No"}, *ask(B, "And this?")]
    llm, expected = ours(name), theirs(name)
    mention = llm.chat(first, GREEDY, use_tqdm=False)[0].prompt_token_ids
    assert mention.count(260) == len(
        llm.llm_engine._inputs.encode(prompt(spelt(name, "@"), A)).images[0].positions
    )

    first[0]["content"][-1]["text"] = "z" * 30
    llm.chat(first, GREEDY, use_tqdm=False)
    (output,) = llm.chat(second, GREEDY, use_tqdm=False)
    assert output.num_cached_tokens > output.prompt_token_ids.index(262)
    turns = "user:Is @" + "z" * 30, "assistant:No", "user:@And this?", "assistant:"
    text = spelt(name, "<s>" + "<end_of_utterance>".join(turns))
    assert_matches(output, expected, text, [A, B], add_special_tokens=False)


def test_mrope_survives_preemption_and_forks(saved, theirs):
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=1, ignore_eos=True)
    text, expected = spelt("qwen3_5", "a@b"), theirs("qwen3_5")
    with start(saved("qwen3_5"), num_gpu_blocks_override=11) as llm:
        outputs = run(llm, prompt(text, A), prompt(text, B), params=params)
        assert metric(llm, "vllm:num_preemptions") > 0
        (forked,) = run(llm, prompt(text, A), params=SamplingParams(n=2, top_k=1, ignore_eos=True))
    for output, image in zip(outputs, (A, B), strict=True):
        assert_matches(output, expected, text, [image])
    assert tokens(forked)[1:] == [list(outputs[0].outputs[0].token_ids[:16])] * 2


def test_qwen_takes_vllms_bounds_on_pixels(ours, theirs):
    (output,) = run(ours("qwen3_5"), prompt(QWEN_IMAGE, A, min_pixels=64, max_pixels=900))
    size = {"shortest_edge": 64, "longest_edge": 900}
    assert_matches(output, theirs("qwen3_5"), QWEN_IMAGE, [A], size=size)


@pytest.mark.parametrize(
    ("name", "given", "error"),
    [
        ("qwen3_5", prompt("<|image_pad|>", A), r"it needs \['<\|vision_start"),
        ("qwen3_5", prompt(QWEN_IMAGE, picture(402, 2)), "402 x 2 pixels.* at most 200 times"),
        ("qwen3_5", prompt(QWEN_IMAGE, A, max_pixels=4097), "at most 4096"),
        ("qwen3_5", prompt(QWEN_IMAGE, A, size={"longest_edge": 9}), "'shortest_edge': pixels"),
        ("ministral3", prompt("[IMG]", A, size={"longest_edge": 57}), "at most 56"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_prompts_are_refused(ours, name, given, error):
    with pytest.raises(ValueError, match=error):
        run(ours(name), given)


@pytest.mark.parametrize("name", all_but(*ONE_OF_EACH_TOWER, "qwen3_vl"))
def test_the_profiler_counts_the_encoder(ours, saved, name):
    with small_worker(saved(name), "cpu") as worker, torch.no_grad():
        encoder, side = worker._runner.images._encoder, 64 if name in QWENS else 56
        pixels = torch.zeros(side, side, 3, dtype=torch.uint8)
        peak = Memory(worker._runner.setup).peak_bytes(lambda: encoder(pixels))
    assert peak <= encoder.peak_bytes <= 3 * peak


@pytest.mark.parametrize("name", all_but("qwen3_vl", "ministral3"))
@pytest.mark.parametrize(
    "options",
    [{"language_model_only": True}, pytest.param({"device": "static"}, marks=pytest.mark.slow)],
    ids=["asked for", "on a backend without images"],
)
def test_the_language_model_alone(saved, theirs, tmp_path, name, options):
    if name.startswith("qwen3_5") and "device" in options:
        pytest.skip("that backend has no recurrent layers")
    folder = shutil.copytree(saved(name), tmp_path / "model")
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')  # it is not read
    with start(folder, max_model_len=64, **options) as llm:
        (output,) = run(llm, "Only text" * 4)
        with pytest.raises(ValueError, match="without language_model_only"):
            llm.chat(ask(A))
    assert_matches(output, theirs(name), "Only text" * 4, [])


def test_the_memory_that_images_take_is_shown(saved, capsys):
    words = ["plan", str(saved("qwen3_5")), "--device=cpu", "--device-memory=8GiB"]
    assert main([*words, "--dtype=float32", "--max-num-batched-tokens=32"]) == 0
    size = re.search(r"Encoding images +(.*)", capsys.readouterr().out)[1]
    with pytest.raises(ValueError, match=f"language_model_only saves {size}"):
        start(saved("qwen3_5"), num_gpu_blocks_override=None, gpu_memory_utilization=1e-6)


def test_a_checkpoint_without_its_tower_names_the_way_out(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_5"), tmp_path / "model")
    rewrite_tensors(folder, lambda all: {key: x for key, x in all.items() if "visual" not in key})
    with pytest.raises(ValueError, match=r"visual.* is missing.*language_model_only"):
        start(folder)


def test_mistral3_around_another_text_model_is_left_to_transformers(saved):
    fields = json.loads((saved("ministral3") / "config.json").read_text())
    fields["text_config"]["model_type"] = "mistral4"
    with pytest.raises(ValueError, match=r"around mistral4.*pass model_impl='auto'"):
        find_family(ModelConfig("tiny", fields, ModelChoices(model_impl="ferrule")))
