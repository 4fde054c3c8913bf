"""Ferrule's side: its answers and its defaults, kept as plain data once the engine has closed."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ferrule.api.engine_args import EngineArgs, model_source
from ferrule.api.llm import LLM
from ferrule.api.outputs import RequestOutput
from ferrule.api.sampling_params import SamplingParams
from ferrule.frontend.inputs import InputProcessor
from ferrule.weights.quantized.methods import find_settings

from .prompts import BUILT_IN, Prompt, built_in_image

_NUM_LOGPROBS = 5


@dataclass(frozen=True, kw_only=True)
class Answer:
    prompt: Prompt
    prompt_ids: list[int]
    output_ids: list[int]
    """Greedy, and past any end of the text."""
    logprobs: list[dict[int, float]]
    """For each token but the very first: of that token, and of the likeliest in its place.

    It is empty within an image, where nothing is ever drawn.
    """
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
    optional_image: bool = False
    """The last is about the built-in image, which transformers need not be able to read."""
    notes: tuple[str, ...] = ()


def ask_ferrule(args: EngineArgs, prompts: list[Prompt], max_tokens: int) -> Answers:
    """With no `prompts`, it takes the built-in ones that the model can."""
    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(args)}
    with LLM(**options) as llm:
        inputs = llm.llm_engine._inputs
        can_chat = inputs.chat_template or llm.get_tokenizer().chat_template
        wants_image, notes = bool(inputs.images and not prompts), list[str]()
        if inputs._info.skips_images:
            notes.append("No image was compared: only the language model ran.")
        prompts = prompts or [each for each in BUILT_IN if can_chat or not each.is_chat]
        count = min(_NUM_LOGPROBS, vocab_size := inputs._info.vocab_size)
        unsuppressed = {i: 0.0 for i in inputs.defaults.suppressed_ids if 0 <= i < vocab_size}
        params = SamplingParams(
            temperature=0,
            max_tokens=max_tokens,
            ignore_eos=True,
            logit_bias=unsuppressed or None,  # transformers' best token is that of its logits
            logprobs=count,
            prompt_logprobs=count,
        )
        rendered = [_render(prompt, inputs) for prompt in prompts]
        outputs = llm.generate(rendered, params, use_tqdm=False)
        if wants_image:
            try:
                prompt = built_in_image()
                outputs += llm.generate(_render(prompt, inputs), params, use_tqdm=False)
                prompts.append(prompt)
            except ValueError as error:  # such as a context that is too short for it
                notes.append(f"No image was compared: {error}.")
        image_id = inputs.images.tiler.token_id if inputs.images else None
        defaults = llm.get_default_sampling_params()
        return Answers(
            device=inputs._info.device,
            dtype=inputs._info.dtype,
            is_quantised=_is_quantised(args),
            chat_template=inputs.chat_template,
            defaults=defaults,
            stop_ids=sorted(inputs.prepare("0", rendered[0], defaults).request.stop_token_ids),
            each=[_answer(*pair, image_id) for pair in zip(prompts, outputs, strict=True)],
            optional_image=wants_image and not notes,
            notes=tuple(notes),
        )


def _render(prompt: Prompt, inputs: InputProcessor) -> Any:
    return inputs.chat(prompt.messages) if prompt.is_chat else prompt.text


def _answer(prompt: Prompt, output: RequestOutput, image_id: int | None) -> Answer:
    (sample,) = output.outputs
    rows = [*(output.prompt_logprobs or ()), *(sample.logprobs or ())]
    logprobs = [{i: each.logprob for i, each in row.items()} for row in rows if row is not None]
    for index, token_id in enumerate(output.prompt_token_ids[:-1] if prompt.image else ()):
        if token_id == image_id:
            logprobs[index] = {}
    return Answer(
        prompt=prompt,
        prompt_ids=list(output.prompt_token_ids),
        output_ids=list(sample.token_ids),
        logprobs=logprobs,
        has_failed=sample.finish_reason == "error",
    )


def _is_quantised(args: EngineArgs) -> bool:
    if args.quantization not in (None, "gguf") or args.kv_cache_dtype != "auto":
        return True
    source = model_source(args)
    if source.gguf:
        types = {each.type.name for each in source.gguf.tensors.values()}
        return not types <= {"F32", "F16", "BF16"}
    return bool(find_settings(source.json("config.json") or {}, source))
