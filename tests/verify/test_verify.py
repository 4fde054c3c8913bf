"""`ferrule verify` passes what is right, fails what is planted, and says what else differs."""

import json
import re
import shutil
import weakref

import pytest
from PIL import Image

from ferrule.cli import main
from ferrule.models import rotary
from ferrule.models.families import llama
from ferrule.text import tilers
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker import start_up
from tests.gguf.files import byte_level_vocabulary, converted, write
from tests.support.hub import PYTHIA_160M, SMOL, model_folder
from tests.support.text import sentencepiece_tokenizer
from tests.support.tiny_models import TINY_MODELS, save_random_model
from tests.vision.tiny import picture, save_idefics3

SMALL = ["--device", "cpu", "--max-num-seqs", "8", "--max-num-batched-tokens", "128"]


def save(folder, generation_config=None, kind="llama", **fields):
    tokenizer = sentencepiece_tokenizer().wrapped
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 512}
    save_random_model(folder, kind, **sizes, **fields)
    tokenizer.save_pretrained(folder)
    generation_config = {"eos_token_id": 2, **(generation_config or {})}
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("verified"))


@pytest.fixture
def verify(capsys):
    def run(*words):
        capsys.readouterr()
        status = main(["verify", *map(str, words), *SMALL])
        out, err = capsys.readouterr()
        return status, re.sub(" +", " ", out or err)

    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_right_model_passes(verify, folder, dtype):
    status, report = verify(folder, "--dtype", dtype)
    assert status == 0, report
    assert report.count(", same") == 5
    assert "They match" in report
    assert len(report.splitlines()) < 24


def test_a_near_tie_is_shown_and_is_no_mismatch(verify, folder):
    status, report = verify(folder, "--dtype", "bfloat16", "--max-tokens", 100)
    assert status == 0, report
    assert re.search(r"token \d+: .* a near-tie by", report)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_planted_fault_in_the_model_fails(verify, folder, monkeypatch, dtype):
    right = llama.AttentionSpec
    monkeypatch.setattr(
        llama, "AttentionSpec", lambda scale, **fields: right(scale=1.2 * scale, **fields)
    )
    status, report = verify(folder, "--dtype", dtype)
    assert status == 1
    assert re.search(r"MISMATCH:\n prompt 1: logprobs are off by .*rounding explains", report)


def test_another_model_diverges_at_a_named_token(verify, folder, tmp_path):
    other = save(tmp_path, hidden_act="relu")
    status, report = verify(folder, "--reference", other, "--dtype", "float32", "--prompt", "Hi")
    assert status == 1
    number = re.search(r"token (\d+): .* behind by", report)[1]
    assert f"prompt 1: token {number} differs, and is no near-tie" in report


def test_a_planted_second_bos_fails(verify, folder, monkeypatch):
    right = Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *given, **options: [1, *right(*given, **options)]
    )
    status, report = verify(folder, "--prompt", "Hi")
    assert status == 1
    assert "3, DIFFERENT" in report
    assert re.search(r"from index 1 its ids are \[1, (\d+)\] in Ferrule, and \[\1\] in", report)


def test_defaults_that_differ_are_listed_and_are_no_mismatch(verify, tmp_path):
    given = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "no_repeat_ngram_size": 3}
    folder = save(tmp_path, given | {"eos_token_id": 7})
    status, report = verify(folder, "--prompt", "Hi")
    assert status == 0
    table = report.partition("Default Ferrule transformers\n")[2].partition("\n\n")[0]
    assert table.splitlines() == [
        "top_k 0 50",
        "new tokens 16 20",
        "stop tokens [2, 7] [7]",
        "no_repeat_ngram_size ignored 3",
    ]
    _, report = verify(folder, "--prompt", "Hi", "--generation-config", "vllm")
    assert "\ntop_p 1.0 0.9\nrepetition_penalty 1.0 1.1\n" in report


def test_the_defaults_told_of_are_those_that_generate_uses():
    from transformers import GenerationConfig

    from ferrule.cli.verify.settings import _SHARED

    theirs = GenerationConfig._get_default_generation_params()
    assert {name: theirs.get(name, 0) for name in _SHARED} == _SHARED
    assert not theirs["do_sample"]


def test_the_users_prompts_and_template(verify, folder, tmp_path):
    (tmp_path / "prompt.txt").write_text("From a file")
    template = "{{ bos_token }}Q: {{ messages[0].content }}"
    words = ["--prompt-file", tmp_path / "prompt.txt", "--chat", "Hi", "--chat-template", template]
    status, report = verify(folder, *words)
    assert status == 0
    assert re.findall(r"^\d (.*') \d+, same", report, re.M) == ["'From a file'", "chat 'Hi'"]
    assert "The model's own template gives other ids" in report
    assert "The template writes '<s>', and so does the tokenizer" in report
    assert "\ndo_sample True False\ntop_k, if sampling 0 50\n" in report


def test_a_processors_template_that_reads_only_parts(verify, tmp_path):
    folder = save_idefics3(tmp_path)
    status, report = verify(folder, "--chat", "Hi", "--max-tokens", 2)
    assert status == 0, report
    assert "has no chat template" not in verify(folder, "--prompt", "Hi", "--max-tokens", 2)[1]


@pytest.mark.parametrize("name", ["phi3", "phimoe"])
def test_longrope_passes_on_both_sides_of_its_switch_and_across(
    verify, tmp_path, monkeypatch, name
):
    kind, fields = TINY_MODELS[name]
    words = [save(tmp_path, kind=kind, **fields), "--dtype", "float32", "--max-tokens", 8]
    words += [f"--prompt={'z' * length}" for length in (5, 42, 46, 47)]
    status, report = verify(*words)
    assert status == 0, report
    assert re.findall(r"(\d+), same", report) == ["7", "44", "48", "49"]
    assert ("was given the long factors" in report) == (name == "phimoe")

    monkeypatch.setattr(rotary.Rotary, "switch_within", lambda *_: None)
    status, report = verify(*words)
    assert (status, sorted(set(re.findall(r"prompt (\d):", report)))) == (1, ["2", "3", "4"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "glm4_moe", "llama4", "deepseek_v3", "gemma4_moe"])
def test_a_mixture_passes(verify, tmp_path, name):
    kind, fields = TINY_MODELS[name]
    status, report = verify(
        save(tmp_path, kind=kind, **fields), "--dtype=float32", "--max-tokens=4"
    )
    assert status == 0, report


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("seeing"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_sees_is_shown_an_image(verify, seeing, monkeypatch, dtype):
    words = [seeing, "--dtype", dtype, "--max-tokens", 2]
    status, report = verify(*words)
    assert status == 0, report
    assert re.search(r"^6 image .*, same", report, re.M)

    right = tilers.Idefics3Tiler.cut

    def with_colours_swapped(own, image, how):
        return right(own, Image.merge("RGB", image.split()[::-1]), how)

    monkeypatch.setattr(tilers.Idefics3Tiler, "cut", with_colours_swapped)
    status, report = verify(*words)
    assert (status, set(re.findall(r"prompt (\d):", report))) == (1, {"6"})


def test_the_users_image_is_cut_alike_on_both_sides(verify, seeing, tmp_path, monkeypatch):
    picture(70, 90).save(path := tmp_path / "own.png")
    words = [seeing, "--image", path, "--max-tokens", 2]
    whole = ["--mm-processor-kwargs", '{"do_image_splitting": false}']
    reports = [verify(*words, *more) for more in ([], whole)]
    assert [status for status, _ in reports] == [0, 0], reports
    assert len({re.search(r"(\d+), same", report)[1] for _, report in reports}) == 2

    right = tilers.Idefics3Tiler.cut
    monkeypatch.setattr(
        tilers.Idefics3Tiler, "cut", lambda own, image, how: right(own, image.resize((90, 9)), how)
    )
    status, report = verify(*words)
    assert status == 1
    assert "MISMATCH:\n the prompt with an image of 70 x 90: from index" in report


def test_the_report_says_if_the_built_in_image_was_left_out(verify, seeing, monkeypatch):
    status, report = verify(seeing, "--max-tokens", 1, "--limit-mm-per-prompt", '{"image": 0}')
    assert (status, "No image was compared: only the language model" in report) == (0, True)
    status, report = verify(seeing, "--max-tokens", 1, "--max-image-pixels", 9)
    assert (status, "No image was compared: image 1 has 480 x 200" in report) == (0, True)
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", None)
    status, report = verify(seeing, "--max-tokens", 1)
    assert (status, "No image was compared: transformers" in report) == (0, True)


def test_overrides_reach_both_sides(verify, folder):
    overrides = '{"rope_theta": 50, "hidden_act": "relu"}'
    status, report = verify(folder, "--dtype", "float32", "--hf-overrides", overrides)
    assert status == 0, report


def test_quantisation_is_measured_and_not_judged(verify, folder):
    status, report = verify(folder, "--dtype", "float32", "-q", "q4_0", "--prompt", "Hi")
    assert status == 0
    assert float(re.search(r"2, same (\S+)", report)[1]) > 0.01
    assert "is not judged" in report


def test_gguf_is_compared_with_the_model_that_it_was_made_from(verify, folder, tmp_path):
    path = write(tmp_path / "model.gguf", *converted(folder))
    words = [path, "--tokenizer", folder, "--dtype", "float32", "--prompt", "Hi"]
    assert "name the model that it was made from with --reference" in verify(*words)[1]
    status, report = verify(*words, "--reference", folder)
    assert (status, report.splitlines()[-1]) == (0, "They match.")
    status, report = verify(*words, "--reference", folder, "-q", "q4_0")
    assert (status, "is not judged" in report) == (0, True)


def test_a_tokenizer_class_that_departs_from_its_file_is_named(verify, tmp_path):
    """SmolLM2's file cuts a text before each digit, as its GGUF does. GPT2Tokenizer does not."""
    from transformers import AutoTokenizer

    folder = save_random_model(tmp_path / "model", "llama", vocab_size=49_152, hidden_size=32)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(model_folder(SMOL) / name, folder)
    metadata, tensors = converted(folder)
    metadata |= byte_level_vocabulary(AutoTokenizer.from_pretrained(folder), "smollm")
    path = write(tmp_path / "model.gguf", metadata, tensors)
    for model in ([folder], [path, "--reference", folder]):
        status, report = verify(*model, "--prompt", "a\n\n1", "--max-tokens", 1)
        assert (status, "AutoTokenizer picks GPT2Tokenizer" in report) == (0, True), report


def test_naming_gguf_as_the_quantisation_excuses_no_error(verify, folder):
    status, report = verify(folder, "--dtype", "float32", "-q", "gguf", "--prompt", "Hi")
    assert (status, report.splitlines()[-1]) == (0, "They match.")


def test_quantisation_does_not_excuse_another_model(verify, folder, tmp_path):
    other = save(tmp_path, intermediate_size=160)
    status, report = verify(folder, "-q", "q8_0", "--prompt", "Hi", "--reference", other)
    assert status == 1
    assert "more than the logits' own spread" in report


def test_one_model_is_held_at_a_time(verify, folder, monkeypatch):
    from transformers import AutoModelForCausalLM

    held, counts = [], []
    load, start = AutoModelForCausalLM.from_pretrained, start_up.new_runner

    def loading(*given, **options):
        counts.append(sum(each() is not None for each in held))
        held.append(weakref.ref(model := load(*given, **options)))
        return model

    def starting(backend, setup, model, *others):
        held.append(weakref.ref(model.graph))
        return start(backend, setup, model, *others)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", loading)
    monkeypatch.setattr(start_up, "new_runner", starting)
    assert verify(folder, "--dtype", "bfloat16", "--prompt", "Hi")[0] == 0
    assert (len(held), counts) == (3, [0, 0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "another"], "name one model"),
        (["--load-format", "dummy"], "leave out --load-format dummy"),
        (["--skip-tokenizer-init"], "leave out --skip-tokenizer-init"),
        (["--max-tokens", "0"], "--max-tokens"),
        (["--prompt-file", "absent.txt"], "absent.txt"),
        (["--image", __file__], "the image .* is not a file of any of the formats"),
        (["--prompt", "Hi", "--reference", "/"], "transformers .* cannot run '/'"),
    ],
)
def test_a_mistake_gives_one_line(verify, folder, words, message):
    status, text = verify(folder, *words)
    assert status == 1
    assert re.search(f"^ferrule: error: .*{message}", text, re.M)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("model_impl", ["ferrule", "transformers"])
@pytest.mark.parametrize("name", [SMOL, PYTHIA_160M])
def test_real_models_raise_no_false_alarm(verify, record_property, name, model_impl, dtype):
    words = ["--dtype", dtype, "--model-impl", model_impl, "--max-model-len", 256]
    status, report = verify(model_folder(name), *words)
    record_property("measured", f"{name}, {model_impl}\n{report}")
    assert status == 0, report
