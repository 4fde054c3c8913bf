"""How to serve: what `ferrule serve` takes beside the engine's arguments."""
# ruff: noqa: RUF009  (`option` makes a dataclass field)

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ferrule.api.options import check_options, choice, integer, number, option
from ferrule.api.sampling_params import MAX_SAMPLES
from ferrule.text import checks
from ferrule.text.chat import CONTENT_FORMATS
from ferrule.text.checks import InputError
from ferrule.text.replies.model_format import tool_call_parser

_LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")
_limit = integer(1)


def _words(name: str, value: Any) -> list[str]:
    """A list may also be one word of JSON, which is how vLLM takes these."""
    words = checks.items(name, value)
    if len(words) == 1 and str(words[0]).startswith("["):
        with suppress(ValueError):
            words = json.loads(words[0])
    return [checks.text(name, word) for word in words]


def _keys(name: str, value: Any) -> list[str]:
    keys = checks.items(name, value)
    if not all(isinstance(key, str) and key and key == key.strip() for key in keys):
        raise InputError(f"{name} is empty, or has a space at one end; no client could send it")
    return keys


def _root_path(name: str, value: Any) -> str:
    path = checks.text(name, value, may_be_empty=True).strip("/")
    return path and f"/{path}"


def _weight_transfer(name: str, value: Any) -> dict[str, Any]:
    known = {
        "backend": ("nccl", choice("nccl", "gloo")),
        "packing": ("split", choice("split", "whole")),
        "timeout": (60.0, number(0, 86_400, above=True)),
    }
    given = checks.mapping(name, value)
    for key in given:
        checks.choice(f"a key of {name}", key, known)
    if given.get("backend") != "gloo" and "packing" not in given:  # the wrong one garbles weights
        raise InputError(
            f"{name} needs 'packing', as NCCL's senders differ and do not say how: 'split' if the "
            "trainer has vLLM 0.35 or later, or else 'whole'"
        )
    return {key: check(f"{name}[{key!r}]", given.get(key, x)) for key, (x, check) in known.items()}


@dataclass(kw_only=True, slots=True)
class ServerArgs:
    host: str = option("127.0.0.1", checks.text, "the address to listen on; 0.0.0.0 is all")
    port: int = option(8000, integer(0, 65535), "the port; 0 picks a free one")
    uds: str | None = option(None, checks.text, "listen on this Unix socket instead")
    root_path: str = option("", _root_path, "the prefix under which a proxy shows this server")
    api_key: list[str] | None = option(None, _keys, "clients must send one of these", secret=True)
    ssl_keyfile: str | None = option(None, checks.text, "the TLS key")
    ssl_certfile: str | None = option(None, checks.text, "the TLS certificate")
    ssl_ca_certs: str | None = option(None, checks.text, "who signs clients' certificates")
    ssl_cert_reqs: int = option(0, integer(0, 2), "a client's certificate: 1 optional, 2 required")
    allowed_hosts: list[str] | None = option(
        None, _words, "names that requests may have as their Host, beside localhost; * is any"
    )
    allowed_origins: list[str] | None = option(
        None, _words, "web pages that may use the server; the default is this machine's; * is any"
    )
    allowed_methods: list[str] | None = option(None, _words, "for CORS; the default is any")
    allowed_headers: list[str] | None = option(None, _words, "for CORS; the default is any")
    allow_credentials: bool = option(False, checks.flag, "for CORS")
    middleware: list[str] | None = option(None, _words, "an ASGI class or function, as module.name")
    shutdown_timeout: float = option(
        30.0, number(0, 86_400), "seconds for open requests to end after SIGTERM"
    )
    sse_keep_alive_interval: float = option(
        0.0, number(0, 86_400), "seconds between keep-alives, which completions then get too"
    )
    uvicorn_log_level: str = option("info", choice(*_LOG_LEVELS), ", ".join(_LOG_LEVELS))
    disable_uvicorn_access_log: bool = option(False, checks.flag, "log no line for each request")
    disable_fastapi_docs: bool = option(False, checks.flag, "serve no page at / or /docs")
    otlp_traces_endpoint: str | None = option(
        None, checks.text, "send a span for each request to this OpenTelemetry collector"
    )

    lora_modules: list[str] | None = option(
        None, checks.texts, "LoRA adapters that a request may name as its model, each as name=path"
    )
    enable_training_routes: bool = option(
        False, checks.flag, "let clients change weights and adapters, pause and sleep; needs a key"
    )
    weight_transfer_config: dict[str, Any] | None = option(
        None,
        _weight_transfer,
        'take a trainer\'s broadcasts, as {"backend": "nccl", "packing": "split"}',
    )
    chat_template_content_format: str = option(
        "auto", choice(*CONTENT_FORMATS), "how the template reads content: auto, string or openai"
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, checks.mapping, "template variables, unless a request sets them"
    )
    trust_request_chat_template: bool = option(
        False, checks.flag, "let a request bring its own template"
    )
    enable_auto_tool_choice: bool = option(False, checks.flag, "not needed: it is always on")
    tool_call_parser: str | None = option(
        None, tool_call_parser, "one of vLLM's names; the default is found from the chat template"
    )
    response_role: str = option("assistant", checks.text, "the role of a chat's answer")
    return_tokens_as_token_ids: bool = option(False, checks.flag, "write token_id:N in logprobs")
    enable_prompt_tokens_details: bool = option(False, checks.flag, "report cached tokens in usage")
    enable_force_include_usage: bool = option(False, checks.flag, "put usage in every chunk")
    enable_request_id_headers: bool = option(False, checks.flag, "answer with X-Request-Id")
    allow_embedding_token_ids: bool = option(
        False, checks.flag, "let /v1/embeddings take token ids, which must be the model's own"
    )

    max_request_bytes: int | None = option(
        None, _limit, "what one request may cost; the default is 512 MiB, or 2 KiB a context token"
    )
    max_queued_bytes: int | None = option(
        None, _limit, "what open requests may hold; the default is 4 times --max-request-bytes"
    )
    max_queued_requests: int = option(16_384, _limit, "most prompts that wait or run at once")
    max_stored_bytes: int = option(
        2**28, integer(0), "what responses kept for previous_response_id may take; 0 keeps none"
    )

    receive_timeout: float = option(
        60.0, number(0, 86_400, above=True), "seconds for headers, or for a pause in a body"
    )
    max_header_bytes: int = option(2**16, integer(1024), "the most that a request's headers take")
    max_body_bytes: int = option(32 * 2**20, _limit, "the largest request body")
    max_json_depth: int = option(64, integer(4, 256), "the deepest nesting in a body")
    max_json_values: int = option(2**21, _limit, "most values in a body, token ids included")
    max_n: int = option(MAX_SAMPLES, _limit, "most choices of a request, over all its prompts")
    max_stop_strings: int | None = option(None, _limit, "most stop strings of a request")
    max_bad_words: int | None = option(None, _limit, "most bad words of a request")
    max_stop_length: int | None = option(None, _limit, "the longest stop string or bad word")

    def __post_init__(self) -> None:
        check_options(self)
        if self.enable_training_routes and not self.api_key:
            raise InputError(
                "--enable-training-routes lets clients change the model; pass --api-key"
            )
        if self.weight_transfer_config and not self.enable_training_routes:
            raise InputError("--weight-transfer-config needs --enable-training-routes; pass both")
        wants_tls = self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs
        if wants_tls and not self.ssl_certfile:
            raise InputError("TLS needs the server's certificate; pass --ssl-certfile")
