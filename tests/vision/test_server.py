"""Images through `ferrule serve` and the async engine."""

import asyncio
import json
from contextlib import ExitStack, closing

import pytest

from ferrule import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tests.support.server import serve, wait_for
from tests.vision import reference
from tests.vision.hosts import PICTURE, Host
from tests.vision.tiny import ask, image_part, picture

pytestmark = pytest.mark.xdist_group("vision-server")

CHAT = "/v1/chat/completions"
FLAGS = ("--trust-remote-code", "--max-num-seqs", 5, "--disable_sliding_window")
TEXT = "<|user|>\n<|image_1|>\nWhat?<|end|>\n<|assistant|>\n"


@pytest.fixture(scope="module")
def server(phi3v_folder):
    more = ("--allowed-media-domains", "127.0.0.1", "--image-fetch-timeout", 100)
    exact = ("--dtype", "float32")  # bfloat16 may settle a near-tie unlike the reference
    with serve(phi3v_folder, *FLAGS, *more, *exact) as server:
        yield server


def body(*parts, **fields):
    return {"messages": ask(*parts), "max_tokens": 3, "temperature": 0, **fields}


def test_an_answer_about_an_image_is_the_references(server, phi3v_folder, host):
    expected = reference.Phi3V(phi3v_folder)
    for part, options in ((PICTURE, {}), (image_part(f"{host.url}/a"), {"num_crops": 2})):
        extra = {"return_token_ids": True, "mm_processor_kwargs": options}
        reply = server.client.chat.completions.create(
            model=server.model, **body("What?", part), extra_body=extra
        )
        token_ids = reply.choices[0].token_ids
        prompt_ids, rows = expected.run(TEXT, [PICTURE], token_ids, **options)
        assert reply.prompt_token_ids == prompt_ids
        assert reply.usage.prompt_tokens == len(prompt_ids)
        assert token_ids == rows.argmax(-1).tolist()
        for special in (None, True):
            given = body("What?", part, mm_processor_kwargs=options, add_special_tokens=special)
            assert server.post("/tokenize", given).json()["tokens"] == prompt_ids


def test_a_rendered_image_goes_with_other_token_ids(server):
    """As TRL does it: the features of a chat that is thrown away, and its own prompt."""
    options = {"mm_processor_kwargs": {"num_crops": 2}, "return_token_ids": True}
    chat = server.post(CHAT, body("What?", PICTURE, **options)).json()
    rendered = server.post(f"{CHAT}/render", body(PICTURE, **options)).json()
    (place,) = rendered["features"]["mm_placeholders"]["image"]
    assert len(set(rendered["token_ids"][place["offset"] :][: place["length"]])) == 1
    reply = server.post(
        "/inference/v1/generate", rendered | {"token_ids": chat["prompt_token_ids"]}
    )
    assert reply.json()["choices"][0]["token_ids"] == chat["choices"][0]["token_ids"]


def test_bad_images_are_the_clients_fault(server, host, tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    with Host("127.0.0.2") as unlisted:
        for given, error in (
            (body(image_part(f"{unlisted.url}/a")), "does not list"),
            (body(image_part(f"{host.url}/redirect?{unlisted.url}/a")), "does not list"),
            (body(image_part(f"{host.url}/missing")), "404"),
            (body(image_part(path.as_uri())), "--allowed-local-media-path"),
            (body({"type": "image_pil", "image_pil": str(path)}), "not a data:"),
            (body(image_part("data:image/png;base64,AAAA")), "not a file of any"),
            (body({"type": "image_url"}), "must be a string"),
            (body(PICTURE, mm_processor_kwargs={"crops": 1}), "not 'crops'"),
        ):
            reply = server.post(CHAT, given)
            assert (reply.status, error in reply.text) == (400, True), reply.text
        assert unlisted.num_connections == 0
    assert server.post(CHAT, body(PICTURE)).status == 200


def test_slow_hosts_hold_up_no_other_request(server, host):
    slow = body(image_part(f"{host.url}/held"))
    with ExitStack() as stack:
        held = [stack.enter_context(closing(server.begin("POST", CHAT, slow))) for _ in range(12)]
        wait_for(lambda: len(host.requests) == len(held), 60)
        assert server.post(CHAT, body("Hi")).status == 200
        assert server.post(CHAT, body(PICTURE)).status == 200
        host.released.set()
        assert all("choices" in json.load(each.getresponse()) for each in held)


def test_the_async_engine_takes_images_and_guards_urls(idefics3_folder, host):
    params, image = SamplingParams(temperature=0, max_tokens=4, logprobs=3), picture(70, 50)

    async def answer(given):
        prompt = {"prompt": "<image>?", "multi_modal_data": {"image": given}}
        return [output async for output in engine.generate(prompt, params, "id")][-1]

    with AsyncLLMEngine(
        AsyncEngineArgs(str(idefics3_folder), device="cpu", dtype="float32")
    ) as engine:
        with pytest.raises(ValueError, match="not public"):
            asyncio.run(answer(f"{host.url}/a"))
        output = asyncio.run(answer(image))
    assert host.num_connections == 0
    reference.assert_matches(output, reference.Idefics3(idefics3_folder), "<image>?", [image])
