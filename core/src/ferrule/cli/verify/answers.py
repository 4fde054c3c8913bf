"""Ferrule's side: its answers and its defaults, kept as plain data once the engine has closed."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule.api.engine_args import EngineArgs, model_source
from ferrule.api.llm import LLM
from ferrule.api.outputs import RequestOutput
from ferrule.api.sampling_params import SamplingParams
from ferrule.text.chat import Message

_NUM_LOGPROBS = 5


class Prompt(NamedTuple):
    text: str
    is_chat: bool = False

    @property
    def messages(self) -> list[Message]:
        return [{"role": "user", "content": self.text}]


_BUILT_IN = (
    Prompt("The capital of France is"),
    Prompt('def fibonacci(n):\n    """The nth number."""\n'),
    Prompt("  Grüße aus Köln, 你好!\n\n1, 2, 3,"),
    Prompt(
        "The keeper climbed the stairs at dusk, wound the clockwork and trimmed the wick. For "
        "thirty years no ship had struck the reef. But that night the fog came early, and"
    ),
    Prompt("Why is the sky blue?", is_chat=True),
)


@dataclass(frozen=True, kw_only=True)
class Answer:
    prompt: Prompt
    prompt_ids: list[int]
    output_ids: list[int]
    """Greedy, and past any end of the text."""
    logprobs: list[dict[int, float]]
    """For each token but the very first: of that token, and of the likeliest in its place."""
    has_failed: bool
    """The logits were not numbers."""


@dataclass(frozen=True, kw_only=True)
class Answers:
    device: str
    dtype: str
    is_quantised: bool
    chat_template: str | None
    """One that replaces the tokenizer's: the user's, or the processor's."""
    defaults: SamplingParams
    stop_ids: list[int]
    each: list[Answer]


def ask_ferrule(args: EngineArgs, prompts: list[Prompt], max_tokens: int) -> Answers:
    """With no `prompts`, it takes the built-in ones that the model can."""
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(args)}
    with LLM(**options) as llm:
        inputs = llm.llm_engine._inputs
        can_chat = inputs.chat_template or llm.get_tokenizer().chat_template
        prompts = prompts or [each for each in _BUILT_IN if can_chat or not each.is_chat]
        count = min(_NUM_LOGPROBS, inputs._info.vocab_size)
        params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=True,
            logprobs=count,
            prompt_logprobs=count,
        )
        rendered: list[Any] = [inputs.chat(p.messages) if p.is_chat else p.text for p in prompts]
        outputs = llm.generate(rendered, params, use_tqdm=False)
        defaults = llm.get_default_sampling_params()
        return Answers(
            device=inputs._info.device,
            dtype=inputs._info.dtype,
            is_quantised=_is_quantised(args),
            chat_template=inputs.chat_template,
            defaults=defaults,
            stop_ids=sorted(inputs.prepare("0", rendered[0], defaults).request.stop_token_ids),
            each=list(map(_answer, prompts, outputs)),
        )


def _answer(prompt: Prompt, output: RequestOutput) -> Answer:
    (sample,) = output.outputs
    rows = [*(output.prompt_logprobs or ()), *(sample.logprobs or ())]
    return Answer(
        prompt=prompt,
        prompt_ids=list(output.prompt_token_ids),
        output_ids=list(sample.token_ids),
        logprobs=[{i: each.logprob for i, each in row.items()} for row in rows if row is not None],
        has_failed=sample.finish_reason == "error",
    )


def _is_quantised(args: EngineArgs) -> bool:
    if args.quantization not in (None, "gguf") or args.kv_cache_dtype != "auto":
        return True
    source = model_source(args)
    if source.gguf:
        types = {each.type.name for each in source.gguf.tensors.values()}
        return not types <= {"F32", "F16", "BF16"}
    return bool((source.json("config.json") or {}).get("quantization_config"))
