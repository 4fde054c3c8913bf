"""What the soak's users do. Each visit checks its own outcome."""

import asyncio
import json
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial

import anthropic
import openai
import pytest

MAX_MODEL_LEN = 512
MAX_BODY_BYTES = 50_000
WORDS = ["the", "ferry", "left", "at", "dawn", "天空", "是蓝色的", "café", "🙂", "\n", "1987", "."]
KNOWN_PROMPTS = [f"On day {day} of the voyage, " * day for day in range(1, 13)]
ENDLESS = {"max_tokens": 150, "ignore_eos": True}

BAD_FIELDS = [
    (400, {"temperature": -1}),
    (400, {"max_tokens": "many"}),
    (400, {"max_tokens": MAX_MODEL_LEN}),
    (400, {"n": 10**6}),
    (400, {"stop": ["a"] * 1000}),
    (400, {"prompt": ""}),
    (400, {"prompt": [10**9]}),
    (400, {"prompt": "word " * 2000}),
    (400, {"prompt": ["fine", "word " * 600], "stream": True}),
    (400, {"guided_regex": "a", "guided_choice": ["a"]}),
    (404, {"model": "another"}),
    (413, {"prompt": "x" * MAX_BODY_BYTES}),
]
BAD_BODIES = [b"", b"{", b"[1]", b"\xff\xfe", b"[" * 5000, b'{"prompt": "\\ud800"}']


class Users:
    def __init__(self, server, client, claude):
        self._server, self._client, self._claude = server, client, claude
        self._known, self._known_chats = {}, {}
        self._reply_ids = set()
        self.outcomes = Counter()
        self.num_answered_choices = 0
        self.visits = {
            self.complete: 14,
            self.outgrow_the_cache: 1,
            self.chat: 5,
            self.stream: 14,
            self.respond: 6,
            self.send_a_message: 6,
            self.leave_an_agents_stream: 4,
            self.ask_a_known_question: 10,
            self.score: 5,
            self.leave_a_stream: 10,
            self.hang_up: 10,
            self.send_a_bad_field: 10,
            self.send_a_bad_body: 5,
        }

    async def learn_answers(self):
        """One at a time, from an idle server."""
        for prompt in KNOWN_PROMPTS:
            self._known[prompt] = await self._greedy(prompt)
            reply = await self._chat(prompt, temperature=0, max_tokens=10)
            self._known_chats[prompt] = reply.choices[0].message.content

    async def visit(self, random):
        (visit,) = random.choices(list(self.visits), list(self.visits.values()))
        async with asyncio.timeout(120):
            self.outcomes[await visit(random)] += 1

    async def complete(self, random):
        prompts, options = [text(random) for _ in range(random.choice([1, 1, 3]))], sampling(random)
        logprobs = random.choice([None, None, 3])
        reply = await self._complete(prompt=prompts, logprobs=logprobs, **options)
        return self._check(reply, len(prompts) * options["n"], options["max_tokens"])

    async def outgrow_the_cache(self, random):
        reply = await self._complete(
            prompt="Once", n=8, max_tokens=64, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 8 * 64
        return self._check(reply, 8, 64)

    async def chat(self, random):
        options = sampling(random)
        reply = await self._chat(text(random), **options)
        return self._check(reply, options["n"], options["max_tokens"])

    async def stream(self, random):
        options = sampling(random) | {"stream": True, "stream_options": {"include_usage": True}}
        if random.random() < 0.5:
            stream = await self._chat(text(random), **options)
        else:
            stream = await self._complete(prompt=text(random), **options)
        *chunks, last = [chunk async for chunk in stream]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        assert {chunk.id for chunk in chunks} == {last.id}
        assert last.usage.completion_tokens == sum(len(token_ids(each)) for each in choices)
        last.choices = sorted((c for c in choices if c.finish_reason), key=lambda c: c.index)
        return self._check(last, options["n"], options["max_tokens"])

    async def ask_a_known_question(self, random):
        """The CPU backend's logits do not depend on the batch, so a change is a mix-up."""
        prompt = random.choice(KNOWN_PROMPTS)
        assert await self._greedy(prompt) == self._known[prompt]
        return "answered"

    async def respond(self, random):
        """A known question, and then perhaps another turn, from the store."""
        prompt, is_stored = random.choice(KNOWN_PROMPTS), random.random() < 0.7
        create = partial(self._client.responses.create, model=self._server.model, temperature=0)
        options = {"input": prompt, "max_output_tokens": 10, "store": is_stored}
        if random.random() < 0.5:
            events = [event async for event in await create(**options, stream=True)]
            reply = events[-1].response
            deltas = (x.delta for x in events if x.type == "response.output_text.delta")
            assert "".join(deltas) == reply.output_text
        else:
            reply = await create(**options)
        assert reply.output_text == self._known_chats[prompt]
        self.num_answered_choices += 1
        if random.random() < 0.5:
            return "answered"
        try:
            later = await create(input="And?", previous_response_id=reply.id, max_output_tokens=2)
        except openai.NotFoundError:
            assert not is_stored
            return "refused"
        assert is_stored
        assert later.usage.input_tokens > reply.usage.input_tokens
        return "answered"

    async def send_a_message(self, random):
        prompt, messages = random.choice([*KNOWN_PROMPTS, "word " * 600]), self._claude.messages
        options = self._message(prompt, max_tokens=10, extra_body={"temperature": 0})
        if prompt not in self._known_chats:
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
                await messages.create(**options)
            return "refused"
        if random.random() < 0.5:
            async with messages.stream(**options) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await messages.create(**options)
        assert "".join(block.text for block in reply.content) == self._known_chats[prompt]
        self.num_answered_choices += 1
        return "answered"

    async def leave_an_agents_stream(self, random):
        options = {"stream": True, "extra_body": {"ignore_eos": True}}
        if random.random() < 0.5:
            options |= {"model": self._server.model, "max_output_tokens": 150}
            stream = await self._client.responses.create(input=text(random), **options)
        else:
            options = self._message(text(random), max_tokens=150, **options)
            stream = await self._claude.messages.create(**options)
        return await leave(stream, random.randint(0, 6))

    async def score(self, random):
        ids = [random.randrange(100, 50_000) for _ in range(random.randint(2, 20))]
        reply = await self._complete(prompt=ids, echo=True, max_tokens=0, logprobs=1)
        first, *others = reply.choices[0].logprobs.token_logprobs
        assert (first, len(others)) == (None, len(ids) - 1)
        return self._check(reply, 1, max_tokens=1)

    async def leave_a_stream(self, random):
        options = {"n": random.choice([1, 1, 4]), "stream": True, "extra_body": ENDLESS}
        stream = await self._complete(prompt=text(random), **options)
        return await leave(stream, random.randint(0, 3))

    async def hang_up(self, random):
        """While it sends, at once, or while it waits; politely, or with unread data."""
        body = json.dumps({"prompt": text(random), "stream": random.random() < 0.5} | ENDLESS)
        request = post(body.encode())
        _, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        writer.write(
            request[: random.randrange(len(request))] if random.random() < 0.3 else request
        )
        await asyncio.sleep(random.choice([0, 0.005, 0.1]))
        random.choice([writer.close, writer.transport.abort])()
        with suppress(ConnectionError):
            await writer.wait_closed()
        return "left"

    async def send_a_bad_field(self, random):
        status, fields = random.choice(BAD_FIELDS)
        with pytest.raises(openai.APIStatusError) as caught:
            await self._complete(prompt="Hello", extra_body=fields)
        assert caught.value.status_code == caught.value.body["code"] == status, fields
        return "refused"

    async def send_a_bad_body(self, random):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        writer.write(post(random.choice(BAD_BODIES)))
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
        assert head.startswith(b"HTTP/1.1 400")
        assert json.loads(body)["error"]["message"]  # a second reply would spoil the JSON
        return "refused"

    async def _greedy(self, prompt):
        reply = await self._complete(prompt=prompt, temperature=0, max_tokens=10, logprobs=0)
        self._check(reply, 1, 10)
        return reply.choices[0].text, reply.choices[0].logprobs.token_logprobs

    def _complete(self, **options):
        return self._client.completions.create(model=self._server.model, **options)

    def _chat(self, words, **options):
        messages = [{"role": "user", "content": words}]
        create = self._client.chat.completions.create
        return create(model=self._server.model, messages=messages, **options)

    def _message(self, words, **options):
        messages = [{"role": "user", "content": words}]
        return {"model": self._server.model, "messages": messages, **options}

    def _check(self, reply, num_choices, max_tokens):
        assert reply.id not in self._reply_ids
        self._reply_ids.add(reply.id)
        assert [choice.index for choice in reply.choices] == list(range(num_choices))
        assert {choice.finish_reason for choice in reply.choices} <= {"stop", "length"}
        assert reply.usage.completion_tokens <= num_choices * max_tokens
        self.num_answered_choices += num_choices
        return "answered"


async def leave(stream, num_chunks):
    async with stream, aclosing(aiter(stream)) as chunks:
        for _ in range(num_chunks):
            await anext(chunks, None)
    return "left"


def text(random):
    """Some share a prefix of whole blocks, and nearly all are new."""
    prefix = random.choice(["", "", KNOWN_PROMPTS[5]])
    return prefix + " ".join(random.choices(WORDS, k=random.randint(1, 25)))


def sampling(random):
    extras = [
        {},
        {"top_p": 0.9, "top_k": 40},
        {"stop": [" the", random.choice(WORDS), f"{random.random()}"]},
        {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "seed": random.getrandbits(31)},
        {"logit_bias": {str(random.randrange(50_000)): 5}, "min_tokens": 1},
        {"cache_salt": f"{random.random()}", "bad_words": [random.choice(WORDS[:5])]},
    ]
    return {
        "n": random.choice([1, 1, 1, 3]),
        "max_tokens": random.randint(1, 12),
        "extra_body": random.choice(extras) | {"return_token_ids": True},
    }


def token_ids(choice):
    return getattr(choice, "token_ids", None) or []


def post(body):
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
