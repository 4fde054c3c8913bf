"""Gemma's towers, and attention in both directions within an image, against transformers."""

import re
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
import torch

from ferrule import SamplingParams
from ferrule.backend import Memory
from ferrule.cli import main
from ferrule.worker.images import _tiles
from tests.models import test_families
from tests.models.test_families import rewrite_tensors
from tests.support.logprobs import small_worker
from tests.support.tiny_models import WINDOW, save_random_model
from tests.vision import reference, test_models
from tests.vision.reference import assert_matches
from tests.vision.test_models import GREEDY, A, B, metric, prompt, run, tokens
from tests.vision.tiny import ask, picture, save_gemma3, save_gemma4, save_gemma4_unified

pytestmark = [pytest.mark.xdist_group("gemma"), pytest.mark.devices("cpu")]

NAMES = ["gemma3", "gemma4", "gemma4_moe", "gemma4_unified"]


def start(folder, **options):
    """A step has room for one image, and a little more."""
    size = 80 if "gemma4" in folder.name else 48
    return test_models.start(folder, **{"max_num_batched_tokens": size} | options)


def spelt(name, text):
    return text.replace("@", "<start_of_image>" if name == "gemma3" else "<|image|>")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "gemma4_unified":
            return save_gemma4_unified(folder)
        return save_gemma3(folder) if name == "gemma3" else save_gemma4(folder, name)

    return cache(save)


@pytest.fixture(scope="module")
def theirs(saved):
    kinds = {"gemma3": reference.Gemma3, "gemma4_unified": reference.Gemma4Unified}
    return cache(lambda name: kinds.get(name, reference.Gemma4)(saved(name)))


@pytest.fixture(scope="module")
def ours(saved):
    with ExitStack() as engines:
        yield cache(lambda name: engines.enter_context(start(saved(name))))


def assert_all_match(llm, expected, name):
    """Chunks would end inside images, which share their steps with plain text and with decodes."""
    cases = [("No image" * 5, []), ("@What?", [A]), ("a\n@ and then, after that, @b", [B, A])]
    cases = [(spelt(name, text), images) for text, images in (*cases, ("ab" * 15 + "@", [B]))]
    outputs = run(llm, *(prompt(text, *images) for text, images in cases))
    for output, (text, images) in zip(outputs, cases, strict=True):
        assert_matches(output, expected, text, images)


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_transformers(ours, theirs, name):
    assert_all_match(ours(name), theirs(name), name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_under_a_gpus_graphs(saved, theirs, name):
    with start(saved(name), device="cuda", gpu_memory_utilization=0.15) as llm:
        assert_all_match(llm, theirs(name), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_on_tritons_kernels(saved, theirs, name):
    from tests.triton.stand_ins import installed

    text, params = spelt(name, "@a"), SamplingParams(temperature=0, max_tokens=2, logprobs=5)
    sizes = {"max_model_len": 96, "max_num_seqs": 2}
    with installed("Interpreted") as device, start(saved(name), device=device, **sizes) as llm:
        (output,) = run(llm, prompt(text, A), params=params)
    assert_matches(output, theirs(name), text, [A])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"deterministic": True},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_with_other_features(saved, theirs, name, options):
    with start(saved(name), **options) as llm:
        assert_all_match(llm, theirs(name), name)


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_and_its_next_turn(ours, theirs, name):
    first = ask("Is ", A, "z" * 20)
    second = [*first, {"role": "assistant", "content": "No"}, *ask(B, "And this?")]
    ours(name).chat(first, GREEDY, use_tqdm=False)
    (output,) = ours(name).chat(second, GREEDY, use_tqdm=False)
    assert output.num_cached_tokens > output.prompt_token_ids.index(262)
    turns = "user:Is @" + "z" * 20, "assistant:No", "user:@And this?", "assistant:"
    text = spelt(name, "<s>" + "<end_of_utterance>".join(turns))
    assert_matches(output, theirs(name), text, [A, B], add_special_tokens=False)


def test_a_cached_prefix_may_end_inside_an_image(ours, theirs):
    texts = [spelt("gemma3", f"hit@{ending}") for ending in "ab"]
    _, output = (run(ours("gemma3"), prompt(text, A))[0] for text in texts)
    assert output.prompt_token_ids[output.num_cached_tokens - 1 :][:2] == [260, 260]
    assert_matches(output, theirs("gemma3"), texts[1], [A])


def test_an_image_that_fills_a_step_survives_decodes_preemption_and_forks(saved, theirs):
    params = SamplingParams(temperature=0, max_tokens=50, logprobs=1, ignore_eos=True)
    text, sizes = spelt("gemma3", "a@b"), {"max_num_batched_tokens": 36, "max_model_len": 96}
    with start(saved("gemma3"), num_gpu_blocks_override=7, **sizes) as llm:
        outputs = run(llm, prompt(text, A), prompt(text, B), params=params)
        assert metric(llm, "vllm:num_preemptions") > 0
        (forked,) = run(llm, prompt(text, A), params=SamplingParams(n=2, top_k=1, ignore_eos=True))
    for output, image in zip(outputs, (A, B), strict=True):
        assert_matches(output, theirs("gemma3"), text, [image])
    assert tokens(forked)[1:] == [list(outputs[0].outputs[0].token_ids[:16])] * 2


def test_an_image_that_no_step_holds_is_refused(saved, ours):
    given = prompt(spelt("gemma3", "@"), A)
    with start(saved("gemma3"), max_num_batched_tokens=35) as llm:
        with pytest.raises(ValueError, match=r"36 tokens.*max_num_batched_tokens is 35"):
            run(llm, given)
        assert run(llm, "Text still runs")[0].finished
    with pytest.raises(ValueError, match=r"36 tokens.*max_num_seqs to 36.*prompt_logprobs"):
        run(ours("gemma3"), given, params=SamplingParams(prompt_logprobs=0))


def test_a_prompt_is_scored_with_its_images_whole(saved, theirs):
    text, params = spelt("gemma3", "abc@d"), SamplingParams(prompt_logprobs=0, max_tokens=1)
    with start(saved("gemma3"), max_num_seqs=36) as llm:
        (output,) = run(llm, prompt(text, A), params=params)
    token_ids, inputs = output.prompt_token_ids, theirs("gemma3").inputs(text, [A])
    rows = theirs("gemma3").model(**inputs).logits[0, :-1].detach().log_softmax(-1)
    ours = [
        each[i].logprob for i, each in zip(token_ids, output.prompt_logprobs, strict=True) if each
    ]
    expected = rows[range(len(rows)), token_ids[1:]]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("gemma3", {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma4", {"max_soft_tokens": 100}, r"one of \(70, 140"),
    ],
)
def test_bad_options_are_refused(ours, name, options, error):
    with pytest.raises(ValueError, match=error):
        run(ours(name), prompt(spelt(name, "@"), A, **options))


def test_the_small_gemma4_takes_an_image_in_chunks(ours, theirs):
    (output,) = run(ours("gemma4"), prompt("<|image|>", A, max_soft_tokens=140))
    assert output.prompt_token_ids.count(260) > 80
    assert_matches(output, theirs("gemma4"), "<|image|>", [A], max_soft_tokens=140)


def test_gemma4_resizes_any_size_as_transformers_does(ours, theirs):
    reader, expected = ours("gemma4").llm_engine._inputs.images, theirs("gemma4")
    sizes = np.random.default_rng(0).integers(2, 200, (30, 2)).tolist()
    for size in (*sizes, (60, 42), (900, 4), (5, 360), (284, 4)):
        inputs = expected.inputs("<|image|>", [image := picture(*size)], add_special_tokens=False)
        token_ids, (waiting,) = reader.insert(np.array([260], np.int32), [image], None, None)
        assert token_ids.tolist() == inputs["input_ids"][0].tolist()
        across, down = (inputs["image_position_ids"][0].amax(0) + 1).tolist()
        assert _tiles(waiting).shape == (2 * down, 2 * across, 3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["published", "as-held"])
def test_the_other_layouts_of_gemma3(theirs, tmp_path, layout):
    def published(name):
        return re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name)

    folder = save_gemma3(tmp_path, save_original_format=layout == "published")
    rewrite_tensors(folder, lambda tensors: {published(k): x for k, x in tensors.items()})
    with start(folder) as llm:
        assert_all_match(llm, theirs("gemma3"), "gemma3")


def test_the_12b_as_transformers_holds_it_and_its_text_model_alone(theirs, tmp_path):
    (folder := tmp_path / "gemma4").mkdir()
    with start(save_gemma4_unified(folder, save_original_format=False)) as llm:
        assert_all_match(llm, theirs("gemma4_unified"), "gemma4_unified")
    sizes = {"head_dim": 32, "global_head_dim": 64, **WINDOW}
    text = save_random_model(tmp_path / "text", "gemma4_unified_text", **sizes)
    test_families.assert_right(text, test_families.run(text, "cpu"))


@pytest.mark.parametrize(
    ("name", "side"), [("gemma3", 48), ("gemma4", 96), ("gemma4_unified", 198)]
)
def test_the_profiler_counts_the_encoder(saved, name, side):
    with small_worker(saved(name), "cpu") as worker, torch.no_grad():
        encoder, pixels = worker._runner.images._encoder, torch.zeros(side, side, 3).byte()
        peak = Memory(worker._runner.setup).peak_bytes(lambda: encoder(pixels))
    assert peak <= encoder.peak_bytes <= 3 * peak


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_verify_shows_it_an_image(saved, theirs, monkeypatch, capsys, name):
    def inputs(self, prompt, template):
        """In place of the processor, which needs torchvision."""
        text = spelt(name, f"<s>user:@{prompt.text}<end_of_utterance>assistant:")
        return theirs(name).inputs(text, [prompt.image], add_special_tokens=False)

    monkeypatch.setattr("ferrule.cli.verify.reference.Reference.inputs", inputs)
    sizes = ["--max-tokens=3", "--max-num-batched-tokens=128", "--num-gpu-blocks-override=64"]
    status = main(["verify", str(saved(name)), "--device=cpu", "--dtype=float32", *sizes])
    assert re.search(r"^6 +image .*, same", report := capsys.readouterr().out, re.M), report
    assert status == 0, report
