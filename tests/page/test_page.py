"""The pages, in a real browser. `./run nox -s page` runs this."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.scripted import THOUGHT, save_scripted_model
from tests.support.server import serve

playwright = pytest.importorskip("playwright.sync_api", reason="run it with `nox -s page`")
expect = playwright.expect

pytestmark = pytest.mark.slow

KEY, GREETING = "k3y", "Hello there, <b>friend</b>."
LETTERS = [*range(64, 90), 220]  # and a space
OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_scripted_model(tmp_path_factory.mktemp("scripted"), context=2**16)
    flags = ["--served-model-name", "<i>tiny</i>", "--api-key", KEY, "--root-path", "/proxy"]
    with serve(folder, *flags, "--num-gpu-blocks-override", 5000, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, server, request):
    """Nothing may come from elsewhere, break the policy or raise."""
    page, urls, faults = browser.new_page(locale="en-US"), [], []
    page.on("request", lambda each: urls.append(each.url))
    page.on("pageerror", faults.append)
    page.on("console", lambda each: "Policy" in each.text and faults.append(each.text))
    yield page
    if folder := os.environ.get("FERRULE_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"))
    page.close()
    assert faults == []
    assert all(url.startswith(f"{server.url}/") and KEY not in url for url in urls)


@pytest.fixture
def chat(page, server):
    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    return page


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_nothing_shows_without_the_key(page, server):
    page.goto(f"{server.url}/proxy")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_hidden()
    assert "tiny" not in page.content()


def test_a_conversation_is_shown_as_text(chat):
    question = '<img src=x onerror="alert(1)"> Just talk.'
    expect(send(chat, question).locator(".note")).to_contain_text("5 tokens")
    expect(chat.locator(".text")).to_have_text(GREETING)
    expect(chat.locator(".user")).to_have_text(question)
    expect(chat.get_by_label("Model")).to_have_text("<i>tiny</i>")
    with chat.expect_request("**/chat/completions") as sent:
        reply = send(chat, "What is 17 + 25?")
    contents = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert contents == [question, GREETING, "What is 17 + 25?"]
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text(THOUGHT)).to_be_visible()
    assert chat.locator("main img, main b, i").count() == 0
    expect(chat.locator("#hits .value")).to_have_text(re.compile(r"[1-9]\d(\.\d)?%"))


def test_the_gauges_follow_a_reply_and_stopping_frees_the_server(chat, server):
    def endless(route):
        body = route.request.post_data_json | {"ignore_eos": True, "allowed_token_ids": LETTERS}
        route.continue_(post_data=body)

    chat.emulate_media(color_scheme="dark")
    chat.route("**/chat/completions", endless)
    reply = send(chat, "Just talk.")
    expect(chat.locator("#speed .value")).to_have_text(re.compile(r"^[1-9]"))
    expect(chat.locator("#queue .note")).to_contain_text("1 running")
    expect(chat.locator("#cache .value")).not_to_have_text("0%")
    chat.get_by_role("button", name="Stop").click()
    expect(reply.locator(".note")).to_have_text("Stopped")
    server.wait_until_idle()
    expect(chat.locator("#queue .note")).to_contain_text("0 running")
    expect(chat.locator("#speed .value")).to_have_text("0")


def test_an_error_is_shown_and_loses_nothing_on_a_phone(chat):
    chat.set_viewport_size({"width": 380, "height": 700})
    expect(send(chat, "x" * 70_000).locator(".error")).to_contain_text("maximum context length")
    expect(chat.get_by_label("Message")).to_have_value("x" * 70_000)
    chat.get_by_role("button", name="New chat").click()
    expect(chat.get_by_text("Ask the model something.")).to_be_visible()
    expect(send(chat, "Just talk.").locator(".text")).to_have_text(GREETING)
    assert chat.locator("body").bounding_box()["width"] == 380


def test_the_reference(page, server):
    page.goto(f"{server.url}/proxy/")
    page.get_by_role("link", name="API").click()
    route = page.locator(".route", has_text="POST /v1/responses").first
    route.get_by_text("Fields").click()
    expect(route.get_by_text("previous_response_id")).to_be_visible()
