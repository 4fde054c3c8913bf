"""SmolVLM's real files and weights."""

import pytest
from PIL import Image, ImageDraw

from ferrule import LLM, SamplingParams
from tests.support.hub import model_folder
from tests.vision import reference
from tests.vision.tiny import ask, picture

pytestmark = pytest.mark.xdist_group("smolvlm")

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=5)
QUESTION = "What color is the circle?"
UNTILED = {"do_image_splitting": False}


def circle(width, height, colour):
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).circle((width / 2, height / 2), min(width, height) / 3, colour)
    return image


def chat_text(processor, num_images):
    messages = ask(*[{"type": "image"}] * num_images, QUESTION)
    return processor.apply_chat_template(messages, add_generation_prompt=True)


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import hf_hub_download

    folder = model_folder(NAME)
    for stem in ("chat_template", "generation_config", "preprocessor_config", "processor_config"):
        if not (folder / f"{stem}.json").exists():
            hf_hub_download(NAME, f"{stem}.json")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu", dtype="float32", num_gpu_blocks_override=128) as llm:
        yield llm


@pytest.fixture(scope="module")
def transformers(folder):
    return reference.Idefics3(folder)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([(64, 64)], UNTILED),
        ([(64, 64), (300, 90)], UNTILED),
        ([(640, 480), (100, 900)], {}),
        ([(640, 480)], {"size": {"longest_edge": 512}}),
    ],
)
def test_prompt_ids_are_the_processors(llm, transformers, sizes, options):
    inputs, images = llm.llm_engine._inputs, [picture(*size) for size in sizes]
    ours = inputs.encode(inputs.chat(ask(*images, QUESTION), processor_kwargs=options))
    text = chat_text(transformers.processor, len(images))
    theirs = transformers.processor(text=text, images=images, **options)
    assert ours.token_ids.tolist() == list(theirs["input_ids"][0])


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([(64, 64)], UNTILED),
        pytest.param([(64, 64), (300, 90)], UNTILED, marks=pytest.mark.slow),
        pytest.param([(640, 300)], {}, marks=pytest.mark.slow),
    ],
)
def test_greedy_tokens_are_those_of_transformers(llm, transformers, sizes, options):
    images = [circle(*size, "red") for size in sizes]
    (output,) = llm.chat(ask(*images, QUESTION), GREEDY, mm_processor_kwargs=options)
    assert "red" in output.outputs[0].text.lower()
    text = chat_text(transformers.processor, len(images))
    reference.assert_matches(output, transformers, text, images, **options)


@pytest.mark.slow
def test_it_sees_with_every_default():
    with LLM(NAME, device="cpu") as llm:
        chats = [ask(circle(200, 200, colour), QUESTION) for colour in ("blue", "green")]
        blue, green = llm.chat(chats, GREEDY, mm_processor_kwargs=UNTILED)
    assert "blue" in blue.outputs[0].text.lower()
    assert "green" in green.outputs[0].text.lower()
