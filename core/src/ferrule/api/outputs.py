"""What a request gives back, under vLLM's names."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .lora import LoRARequest


@dataclass(slots=True)
class Logprob:
    logprob: float
    """Before bias, penalties, temperature, top-k and top-p, unless `logprobs_mode` says after."""
    rank: int | None = None
    """1 for the likeliest token."""
    decoded_token: str | None = None


SampleLogprobs = list[dict[int, Logprob]]
PromptLogprobs = list[dict[int, Logprob] | None]


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""
    """JSON text, whatever the model's own syntax."""
    is_whole: bool = True
    """If not, the sample ended in the middle of it."""


@dataclass
class ChatMessage:
    """A chat's sample, parsed."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class CompletionOutput:
    """One sample."""

    index: int
    text: str
    token_ids: list[int]
    """They include the token that ended it, and those of a stop string."""
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    finish_reason: str | None = None
    """"stop", "length", "abort" or "error"; None while it runs."""
    stop_reason: int | str | None = None
    """The stop string or token id that ended it; None for the main end-of-sequence token."""
    lora_request: LoRARequest | None = None
    error: str | None = None
    """What went wrong, if `finish_reason` is "error"."""
    message: ChatMessage | None = None
    """Only from `LLM.chat`."""
    routed_experts: NDArray[np.unsignedinteger] | None = field(default=None, compare=False)
    """[num_tokens, num_layers, num_active] With `enable_return_routed_experts`, once it has ended.

    The tokens are the prompt's and its own, but for the last, which never went through the model.
    """

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestStateStats:
    """A request's timings, in seconds. Each `_ts` is by `time.monotonic`, or 0 until then."""

    arrival_time: float = 0.0
    """By `time.time`."""
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0
    num_generation_tokens: int = 0


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    """One for each prompt token. The first is None, since nothing predicts it."""
    outputs: list[CompletionOutput]
    """By index. While a request streams, only the samples that have news."""
    finished: bool
    metrics: RequestStateStats | None = None
    """None under `disable_log_stats`."""
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    weight_version: int = 0
    """Of the weights that made its latest tokens. It counts the calls of `update_weights`."""
    first_weight_version: int = 0
    """Of those that made its first token. It is lower if an update came in between."""
