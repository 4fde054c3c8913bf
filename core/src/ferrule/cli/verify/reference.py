"""transformers' side, with the tokenizer that the model's files describe. One model at a time."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor

from ferrule.api.engine_args import EngineArgs, model_source, tokenizer_source
from ferrule.models.config import ModelConfig
from ferrule.text.hf_tokenizer import load_auto_tokenizer, load_hf_tokenizer
from ferrule.weights.source import ModelSource

from .answers import Answer, Answers
from .prompts import Prompt

Floats = NDArray[np.float64]


class Scores(NamedTuple):
    """What transformers makes of the tokens of one answer."""

    logprobs: Floats
    """One for each entry of `Answer.logprobs`, end to end."""
    best_ids: list[int]
    """Its own greedy choice in the place of each output token."""
    leads: Floats
    """By how much each choice's logprob exceeds that of the output token."""
    spread: float
    """The standard deviation of a row of logits, on average."""


class Reference:
    version: str = transformers.__version__

    def __init__(self, args: EngineArgs, name: str | None) -> None:
        transformers.logging.disable_progress_bar()
        self._args = args
        other = name and ModelSource(name, None, args.download_dir, args.hf_token)
        self._source = other or model_source(args)
        self._tokenizer_source = other or tokenizer_source(args)
        self.generation_config: Any = None
        """Known once `score` has run."""
        self.was_given_long_factors = False
        with self._running():
            self.tokenizer = load_hf_tokenizer(
                self._tokenizer_source, trust_remote_code=args.trust_remote_code
            )
            self._config = self._load(AutoConfig, self._source)
            if args.hf_overrides:
                read = ModelConfig.load(self._source, args.hf_overrides)
                self._config = type(self._config).from_dict(read.fields | dict.fromkeys(read.nulls))

    def prompt_ids(self, prompt: Prompt, template: str | None) -> list[int]:
        if prompt.image:
            return self.inputs(prompt, template)["input_ids"][0].tolist()
        with self._running():
            if not prompt.is_chat:
                return self.tokenizer(prompt.text).input_ids
            content = prompt.text if self._reads_strings(template) else prompt.parts
            return self.tokenizer.apply_chat_template(
                [{"role": "user", "content": content}],
                chat_template=template,
                add_generation_prompt=True,
            ).input_ids

    def inputs(self, prompt: Prompt, template: str | None) -> dict[str, Any]:
        """What the model's processor makes of a prompt with an image."""
        with self._running():
            return dict(
                self._processor.apply_chat_template(
                    prompt.messages,
                    chat_template=template,
                    add_generation_prompt=True,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                    processor_kwargs=dict(self._args.mm_processor_kwargs or {}),
                )
            )

    def class_that_differs(self, texts: list[str]) -> str | None:
        """Name the class that `AutoTokenizer` picks, if it gives these texts other ids."""
        with suppress(Exception):  # then nobody has its ids
            auto = load_auto_tokenizer(
                self._tokenizer_source, trust_remote_code=self._args.trust_remote_code
            )
            if auto(texts).input_ids != self.tokenizer(texts).input_ids:
                return type(auto).__name__
        return None

    def score(self, ours: Answers, dtype: str) -> list[Scores]:
        """Both sides read Ferrule's tokens, so one near-tie does not spoil all that follows it."""
        gc.collect()  # of the model before this one
        seen = [
            self.inputs(each.prompt, ours.chat_template) if each.prompt.image else {}
            for each in ours.each
        ]
        is_text = type(self._config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
        with self._running():
            model = self._load(
                auto,
                self._source,
                config=self._config,
                dtype=getattr(torch, dtype),
                attn_implementation="eager",  # the others leave out soft caps
                experts_implementation="eager",
            )
            self.generation_config = model.generation_config
            return [
                _score(self._logits(model, answer, inputs), answer)
                for answer, inputs in zip(ours.each, seen, strict=True)
            ]

    @cached_property
    def _processor(self) -> Any:
        """The one that resizes with Pillow, as published models' own did."""
        processor = self._load(AutoProcessor, self._source, backend="pil")
        processor.tokenizer = self.tokenizer
        return processor

    @torch.no_grad()
    def _logits(self, model: Any, answer: Answer, inputs: dict[str, Any]) -> torch.Tensor:
        """Uncached. Under longrope a row has the angles of the length at which it was drawn."""
        token_ids = [*answer.prompt_ids, *answer.output_ids][:-1]
        pixels = {
            name: each for name, each in inputs.items() if name.startswith(("pixel", "image"))
        }
        config = model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        switch = math.inf
        if "long_factor" in rope:
            switch = rope["original_max_position_embeddings"]

        def run(length: int) -> torch.Tensor:
            # Phi-MoE's published code changes factors at the switch, and transformers does not.
            is_amiss = config.model_type == "phimoe" and length > switch
            self.was_given_long_factors |= is_amiss
            if is_amiss:
                config.rope_parameters = rope | {"short_factor": rope["long_factor"]}
            ids = torch.tensor([token_ids[:length]])
            # M-RoPE, and Gemma's attention within an image, find the images by these.
            if pixels.keys() & {"image_grid_thw", "image_position_ids"}:
                pixels["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
            elif pixels and model.config.model_type == "gemma3":
                pixels["token_type_ids"] = (ids == model.config.image_token_id).int()
            if pixels and model.config.model_type == "gemma4_unified":
                # Its `forward` lets an image see ahead in all layers, and its `generate` does not.
                rows, kinds = model.get_input_embeddings()(ids), pixels["mm_token_type_ids"]
                pixels["attention_mask"] = model.create_masks_for_generate(
                    model.config, rows, None, None, None, kinds
                )
            logits = model(input_ids=ids, use_cache=False, **pixels).logits[0]
            if is_amiss:
                config.rope_parameters = rope
            return logits

        logits = run(len(token_ids))
        if len(answer.prompt_ids) <= switch < len(token_ids):
            logits[: int(switch)] = run(int(switch))
        return logits

    def _reads_strings(self, template: str | None) -> bool:
        """That of a model that sees may read only typed parts, which its users then pass."""
        probe = Prompt("ferrule-probe")
        with suppress(Exception):
            return probe.text in self.tokenizer.apply_chat_template(
                probe.messages, chat_template=template, tokenize=False
            )
        return False

    def _load(self, auto: Any, source: ModelSource, **options: Any) -> Any:
        folder = Path(source.name).expanduser()
        return auto.from_pretrained(
            folder if folder.is_dir() else source.name,
            revision=source.revision,
            cache_dir=source.download_dir,
            token=source.token,
            trust_remote_code=self._args.trust_remote_code,
            **options,
        )

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RuntimeError(
                f"transformers {self.version} cannot run {self._source.name!r} "
                f"({type(error).__name__}: {error}); name a model that it can with --reference"
            ) from error


def _score(logits: torch.Tensor, answer: Answer) -> Scores:
    logprobs, best_ids, leads, spreads = [], [], [], []
    for index, asked in enumerate(answer.logprobs):
        if not asked:
            continue
        row = logits[index].double().log_softmax(0)
        logprobs += row[list(asked)].tolist()
        spreads.append(float(row[row.isfinite()].std()))
        if (step := index + 1 - len(answer.prompt_ids)) >= 0:
            best_ids.append(int(row.argmax()))
            leads.append(float(row.max() - row[answer.output_ids[step]]))
    return Scores(np.array(logprobs), best_ids, np.array(leads), float(np.mean(spreads)))
