"""Both families against transformers, and what the engine promises about images."""

import json
import shutil

import numpy as np
import pytest
import torch

from ferrule import LLM, SamplingParams
from ferrule.backend import Memory
from ferrule.models.families import idefics3
from ferrule.models.vision import phi3_v
from ferrule.models.vision.config import MAX_TILES
from ferrule.worker.images import _tiles
from tests.support.logprobs import small_worker
from tests.support.tiny_models import save_tiny
from tests.vision import reference
from tests.vision.reference import assert_matches
from tests.vision.tiny import ask, data_url, image_part, picture, save_phi3v

pytestmark = pytest.mark.xdist_group("vision")

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=5, ignore_eos=True)
A, B = picture(100, 70, 1), picture(45, 130, 2)


def start(folder, **options):
    defaults = {
        "device": "cpu",
        "dtype": "float32",
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,  # so that every image is read in several chunks
        "num_gpu_blocks_override": 128,
    }
    return LLM(folder, **defaults | options)


def prompt(text, *images, **options):
    key = "prompt" if isinstance(text, str) else "prompt_token_ids"
    return {key: text, "multi_modal_data": {"image": list(images)}, "mm_processor_kwargs": options}


def run(llm, *prompts, params=GREEDY, **options):
    return llm.generate(prompts, params, use_tqdm=False, **options)


def tokens(output):
    return [output.prompt_token_ids, *(list(sample.token_ids) for sample in output.outputs)]


def metric(llm, name):
    return next(each.value for each in llm.get_metrics() if each.name == name)


@pytest.fixture(scope="module")
def idefics(idefics3_folder):
    with start(idefics3_folder, limit_mm_per_prompt={"image": 5}) as llm:
        yield llm


@pytest.fixture(scope="module")
def phi(phi3v_folder):
    with start(phi3v_folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def idefics_reference(idefics3_folder):
    return reference.Idefics3(idefics3_folder)


@pytest.fixture(scope="module")
def phi_reference(phi3v_folder):
    return reference.Phi3V(phi3v_folder)


@pytest.fixture
def encoded(monkeypatch):
    """The shape of each image that Idefics3's encoder is run on."""
    shapes, forward = [], idefics3.Encoder.forward

    def counted(self, pixels):
        shapes.append(pixels.shape)
        return forward(self, pixels)

    monkeypatch.setattr(idefics3.Encoder, "forward", counted)
    return shapes


def test_idefics3_matches_transformers(idefics, idefics_reference):
    cases = [
        ("<image>What?", [picture(64, 64)], {"do_image_splitting": False}),
        ("a<image> and <image>b", [A, B], {"do_image_splitting": False}),
        ("a<image><image>", [A, B], {}),
        ("<image>", [picture(300, 1)], {}),
        ("<image>", [A], {"size": {"longest_edge": 20}}),
        ("<image>?", [picture(50, 50)], {"size": {"longest_edge": 192}}),
    ]
    outputs = run(idefics, *(prompt(text, *images, **options) for text, images, options in cases))
    for output, (text, images, options) in zip(outputs, cases, strict=True):
        assert_matches(output, idefics_reference, text, images, **options)


def test_idefics3_cuts_any_size_as_transformers_does(idefics, idefics_reference):
    reader, processor = idefics.llm_engine._inputs.images, idefics_reference.processor
    plain = {"do_rescale": False, "do_normalize": False, "add_special_tokens": False}
    for width, height, longest in np.random.default_rng(0).integers(1, 193, (80, 3)).tolist():
        image = picture(width, height)
        options = {"size": {"longest_edge": longest}, "do_image_splitting": width % 4 > 0}
        token_ids, (waiting,) = reader.insert(np.array([260], np.int32), [image], options, None)
        expected = processor(text="<image>", images=[image], **options, **plain)
        assert token_ids.tolist() == list(expected["input_ids"][0])
        assert np.array_equal(_tiles(waiting), np.moveaxis(expected["pixel_values"][0], 1, -1))


def test_a_chat_has_the_processors_template_and_one_bos(idefics, idefics_reference):
    messages = ask("Is ", A, " like ", {"type": "image_pil", "image_pil": B})
    theirs = ask("Is ", {"type": "image"}, " like ", {"type": "image"})
    text = idefics_reference.processor.apply_chat_template(theirs, add_generation_prompt=True)
    options = {"size": {"longest_edge": 64}}
    (output,) = idefics.chat(messages, GREEDY, use_tqdm=False, mm_processor_kwargs=options)
    assert output.prompt_token_ids.count(1) == 1
    assert_matches(output, idefics_reference, text, [A, B], add_special_tokens=False, **options)


def test_phi3v_matches_clip_and_phi3(phi, phi_reference):
    cases = [
        ("<|image_1|>\nWhat?", [A], {}),
        ("<|user|>\n<|image_1|>\n<|image_2|>\nWhich?<|end|>", [A, B], {}),
        ("a<|image_1|>", [B], {"num_crops": 1}),
        ("<|image_1|>", [picture(90, 61)], {"num_crops": 16}),
        ("<|image_1|>" + "a" * 62, [picture(64, 64)], {}),  # it passes the rope switch midway
    ]
    outputs = run(phi, *(prompt(text, *images, **options) for text, images, options in cases))
    assert 96 - GREEDY.max_tokens < len(outputs[-1].prompt_token_ids) < 96
    for output, (text, images, options) in zip(outputs, cases, strict=True):
        assert_matches(output, phi_reference, text, images, **options)


@pytest.mark.slow
@pytest.mark.gpu
def test_both_families_on_a_gpu(idefics3_folder, idefics_reference, phi3v_folder, phi_reference):
    for folder, expected, text in (
        (idefics3_folder, idefics_reference, "a<image> and <image>b"),
        (phi3v_folder, phi_reference, "<|image_1|>\n<|image_2|>\nWhich?"),
    ):
        with start(folder, device="cuda") as llm:
            (output,) = run(llm, prompt(text, A, B))
        assert_matches(output, expected, text, [A, B])


def test_phi3v_has_the_published_tower_unless_told_otherwise(tmp_path):
    folder, image = save_phi3v(tmp_path, vision_config=None, sliding_window=None), picture(800, 600)
    with start(folder, max_num_batched_tokens=512) as llm:
        (output,) = run(llm, prompt("<|image_1|>?", image))
    assert output.prompt_token_ids.count(260) == 757
    assert_matches(output, reference.Phi3V(folder), "<|image_1|>?", [image])


def test_a_phi3v_chat_numbers_its_images(phi, phi_reference):
    reply = [{"role": "assistant", "content": "No"}]
    text = "<|user|>\n<|image_1|>\nA?<|end|>\n<|assistant|>\nNo<|end|>\n<|user|>\n{}<|end|>\n"
    for last, written in (("B?", "<|image_2|>\nB?"), ("Is <|image_2|> B?", "Is <|image_2|> B?")):
        (output,) = phi.chat(ask("A?", A) + reply + ask(B, last), GREEDY, use_tqdm=False)
        assert_matches(output, phi_reference, text.format(written) + "<|assistant|>\n", [A, B])


def test_a_phi3v_template_that_writes_bos_gets_no_second(phi):
    template = "{{ bos_token }}a{{ messages[0].content }}"
    (output,) = phi.chat(ask(A), GREEDY, use_tqdm=False, chat_template=template)
    before_the_image = output.prompt_token_ids[: output.prompt_token_ids.index(260)]
    assert before_the_image.count(1) == 1


def test_every_spelling_of_a_prompt_gives_the_same(idefics):
    text = "a<image>b"
    (expected,) = run(idefics, prompt(text, A))
    outputs = run(
        idefics,
        {"prompt": text, "multi_modal_data": {"image": A}},
        prompt(text, data_url(A)),
        prompt(idefics.get_tokenizer().encode(text), A),
        prompt(expected.prompt_token_ids, A),
    )
    assert [tokens(output) for output in outputs] == [tokens(expected)] * 4


def test_the_prefix_cache_tells_images_apart(idefics, idefics_reference):
    text, images = "a" * 40 + "<image>" + "b" * 20, [picture(64, 64, seed) for seed in (3, 4, 3)]
    outputs = [run(idefics, prompt(text, image))[0] for image in images]
    length = len(outputs[0].prompt_token_ids)
    assert [output.num_cached_tokens for output in outputs] == [0, 32, (length - 1) // 16 * 16]
    for output, image in zip(outputs, images, strict=True):
        assert_matches(output, idefics_reference, text, [image])


def test_an_image_is_encoded_once(idefics3_folder, idefics_reference, encoded):
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=1, ignore_eos=True)
    options = {"num_gpu_blocks_override": 10, "enable_prefix_caching": False}
    with start(idefics3_folder, **options) as llm:
        outputs = run(llm, prompt("<image>", A), prompt("<image>", B), params=params)
        assert metric(llm, "vllm:num_preemptions") > 0
        run(llm, prompt("<image>", picture(9, 9)), params=SamplingParams(n=3, max_tokens=2))
    assert len(encoded) == 3
    for output, image in zip(outputs, (A, B), strict=True):
        assert_matches(output, idefics_reference, "<image>", [image])


def test_salts_do_not_share_an_encoded_image(idefics, encoded):
    run(idefics, *(prompt("<image>", picture(9, 9)) | {"cache_salt": salt} for salt in "aab"))
    assert len(encoded) == 2


@pytest.mark.parametrize("fault", ["rows", "memory"])
def test_an_encoders_fault_ends_only_its_request(idefics, monkeypatch, caplog, fault):
    forward = idefics3.Encoder.forward

    def faulty(self, pixels):
        if len(pixels) == 1 and fault == "memory":
            raise torch.OutOfMemoryError
        return forward(self, pixels)[len(pixels) == 1 :]

    good = prompt(f"{fault}<image>", A)
    (expected,) = run(idefics, good)
    monkeypatch.setattr(idefics3.Encoder, "forward", faulty)
    bad = prompt("<image>", picture(9, 9, len(fault)), do_image_splitting=False)
    failed, output = run(idefics, bad, good)
    assert failed.outputs[0].finish_reason == "error"
    assert ("3 rows, and its prompt has 4" if fault == "rows" else "No memory") in caplog.text
    assert tokens(output) == tokens(expected)


@pytest.mark.parametrize("name", ["idefics3", "phi3v"])
def test_the_profiler_counts_the_encoder(request, name):
    with small_worker(request.getfixturevalue(f"{name}_folder"), "cpu") as worker:
        check_peak(worker._runner)


def check_peak(runner):
    encoder = runner.images._encoder
    is_phi = isinstance(encoder, phi3_v.Encoder)
    shape = (56 * MAX_TILES, 56, 3) if is_phi else (MAX_TILES + 1, 32, 32, 3)
    with torch.no_grad():
        peak = Memory(runner.setup).peak_bytes(lambda: encoder(torch.zeros(shape).byte()))
    assert peak <= encoder.peak_bytes <= 4 * peak
    assert runner.images.peak_bytes() > encoder.peak_bytes


def test_truncation_keeps_an_image_whole_or_drops_it(idefics):
    def cut(num_tokens):
        both = prompt("<image>aaaa<image>b", A, B, do_image_splitting=False)
        return run(idefics, both, tokenization_kwargs={"truncate_prompt_tokens": num_tokens})[0]

    output = cut(10)
    (expected,) = run(idefics, prompt(output.prompt_token_ids, B, do_image_splitting=False))
    assert output.outputs[0].logprobs == expected.outputs[0].logprobs
    with pytest.raises(ValueError, match="cuts through an image, which needs the last 6"):
        cut(5)


@pytest.mark.parametrize(
    ("name", "given", "error"),
    [
        ("idefics", prompt("Hi", A), r"placeholders \[\].*1 images it needs \['<image>'\]"),
        ("idefics", prompt("<image><image>", A), "one for each image"),
        ("idefics", "<image>", "with 0 images"),
        ("idefics", prompt([1, 5], A), "token 260, 0 times for 1 images"),
        ("idefics", prompt([260] * 3, A), "3 times for 1 images.*all 40 of theirs"),
        ("idefics", prompt("<image>" * 6, *[A] * 6), "6 images and the limit is 5.*limit_mm_per"),
        ("idefics", prompt([260] * 6, *[A] * 6), "6 images and the limit is 5"),
        ("idefics", prompt("<image>", A, num_crops=4), "'do_image_splitting'.*not 'num_crops'"),
        ("idefics", prompt("Hi", sise=None), "not 'sise'"),
        ("idefics", prompt("<image>", A, size=64), "must be a dict"),
        ("idefics", prompt("<image>", A, size={"longest_edge": 193}), "at most 192"),
        ("idefics", prompt("<image>", 5), "image 1 must be a PIL image"),
        ("idefics", prompt("<image><image>", A, "cat.png"), "image 2 is 'cat.png'"),
        ("idefics", {"prompt": "Hi", "multi_modal_data": {"video": A}}, "'video'.*only 'image'"),
        ("phi", prompt("<|image_2|><|image_1|>", A, B), r"needs \['<\|image_1\|>', '<\|image_2"),
        ("phi", prompt("<|image_1|><|image|>", A), "2 times for 1 images"),
        ("phi", prompt("<|image_1|>", A, num_crops=37), "at most 36"),
        ("phi", prompt([260] * 99, *[A] * 98, 5), "maximum context length is 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_prompts_are_refused(request, name, given, error):
    llm = request.getfixturevalue(name)
    with pytest.raises(ValueError, match=error):
        run(llm, given)
    assert not llm.llm_engine.has_unfinished_requests()


def test_a_text_model_refuses_images(tmp_path, phi3v_folder):
    with start(save_tiny(tmp_path, "llama"), tokenizer=str(phi3v_folder)) as llm:
        for given in (prompt([5], A), prompt([5], num_crops=4)):
            with pytest.raises(ValueError, match="takes only text"):
                run(llm, given)
        with pytest.raises(ValueError, match="takes only text"):
            llm.chat(ask(A))
    with pytest.raises(ValueError, match=r"mm_processor_kwargs.*takes only text"):
        start(tmp_path, tokenizer=str(phi3v_folder), mm_processor_kwargs={"num_crops": 4})


@pytest.mark.parametrize(("name", "whole"), [("idefics3", "idefics"), ("phi3v", "phi")])
def test_language_model_only_skips_the_encoder_and_keeps_the_template(request, name, whole):
    (expected,) = request.getfixturevalue(whole).chat(ask("Hi"), GREEDY)
    folder = request.getfixturevalue(f"{name}_folder")
    with small_worker(folder, "cpu", language_model_only=True) as worker:
        assert not worker._runner.images
    with start(folder, language_model_only=True) as llm:
        assert tokens(llm.chat(ask("Hi"), GREEDY)[0]) == tokens(expected)


def test_the_engines_arguments_reach_the_images(phi3v_folder, phi, tmp_path):
    A.save(path := tmp_path / "a.png")
    options = {"mm_processor_kwargs": {"num_crops": 1}, "allowed_local_media_path": str(tmp_path)}
    with start(phi3v_folder, **options, max_image_pixels=7000) as llm:
        for given, meant in (({}, {"num_crops": 1}), ({"num_crops": 4}, {})):
            (ours,) = llm.chat(ask(image_part(path.as_uri())), GREEDY, mm_processor_kwargs=given)
            assert tokens(ours) == tokens(phi.chat(ask(A), GREEDY, mm_processor_kwargs=meant)[0])
        with pytest.raises(ValueError, match="max_image_pixels"):
            llm.chat(ask(picture(100, 71)))
    with pytest.raises(ValueError, match="not 'crops'"):
        start(phi3v_folder, mm_processor_kwargs={"crops": 1})


@pytest.mark.parametrize(
    ("filename", "change", "error"),
    [
        ("processor_config.json", {"image_seq_len": 9}, "image_seq_len=9.*image_seq_len=4"),
        ("preprocessor_config.json", {"max_image_size": {"longest_edge": 64}}, "max_image_size"),
        ("preprocessor_config.json", {"do_normalize": False}, "do_normalize"),
        ("config.json", {"scale_factor": 3}, "4 patches, no multiple of 3"),
    ],
)
def test_files_that_disagree_are_refused_at_start(
    idefics3_folder, tmp_path, filename, change, error
):
    path = shutil.copytree(idefics3_folder, tmp_path / "model") / filename
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=error):
        start(path.parent)


@pytest.mark.parametrize(("name", "tag"), [("idefics", "<image>"), ("phi", "<|image_1|>")])
def test_a_mention_of_a_placeholder_is_text(request, name, tag):
    inputs = request.getfixturevalue(name).llm_engine._inputs
    mention = f"Is {tag} like {tag} or <|image|>?"
    reply = {"role": "assistant", "content": mention}
    for images in ([], [A]):
        encoded = inputs.encode(inputs.chat([*ask(*images, mention), reply, *ask(mention)]))
        assert len(encoded.images) == len(images)
        assert inputs.tokenizer.decode(encoded.token_ids.tolist()).count(mention) == 3
        places = np.flatnonzero(encoded.token_ids == inputs.images.tiler.token_id)
        assert places.tolist() == [i for image in encoded.images for i in image.positions]


def test_placeholders_that_match_a_messages_images_place_them(phi):
    inputs = phi.llm_engine._inputs
    messages = [*ask(A, "a"), *ask("b<|end|><|image_2|>c<|image_3|>", A, B)]
    chat = inputs.chat(messages, add_generation_prompt=False)
    turns = ["<|image_1|>\na", "b<|end|><|image_2|>c<|image_3|>"]
    assert chat["prompt"] == "".join(f"<|user|>\n{turn}<|end|>\n" for turn in turns)
    tokens = inputs.tokenizer.wrapped.convert_ids_to_tokens(chat["prompt_token_ids"])
    assert (tokens.count("<|image|>"), tokens.count("<|end|>")) == (3, 2)


@pytest.mark.parametrize("name", ["idefics", "phi"])
def test_a_waiting_image_holds_far_less_than_its_tiles(request, name):
    reader = request.getfixturevalue(name).llm_engine._inputs.images
    options = {"size": {"longest_edge": 192}} if name == "idefics" else {"num_crops": 36}
    place = np.array([reader.tiler.token_id], np.int32)
    for image in (picture(1, 1), picture(20, 30), picture(1, 1).resize((900, 900))):
        _, (waiting,) = reader.insert(place, [image], options, None)
        assert 20 * waiting.nbytes < _tiles(waiting).nbytes
        assert waiting.nbytes >= len(waiting.pixels)


def test_a_large_photo_leaves_the_worker_nothing_to_resize(idefics):
    reader = idefics.llm_engine._inputs.images
    _, (waiting,) = reader.insert(np.array([260], np.int32), [picture(400, 300)], None, None)
    assert waiting.tiling is None
