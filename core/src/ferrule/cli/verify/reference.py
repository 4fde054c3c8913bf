"""transformers' side, loaded as its own users load it. It holds one model at a time."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ferrule.api.engine_args import EngineArgs, model_source, tokenizer_source
from ferrule.models.config import ModelConfig
from ferrule.weights.source import ModelSource

from .answers import Answer, Prompt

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
        with self._running():
            self.tokenizer = self._load(AutoTokenizer, self._tokenizer_source)
            self._config = self._load(AutoConfig, self._source)
            if args.hf_overrides:
                read = ModelConfig.load(self._source, args.hf_overrides)
                self._config = type(self._config).from_dict(read.fields | dict.fromkeys(read.nulls))

    def prompt_ids(self, prompt: Prompt, template: str | None) -> list[int]:
        with self._running():
            if not prompt.is_chat:
                return self.tokenizer(prompt.text).input_ids
            parts = [{"type": "text", "text": prompt.text}]
            content = prompt.text if self._reads_strings(template) else parts
            return self.tokenizer.apply_chat_template(
                [{"role": "user", "content": content}],
                chat_template=template,
                add_generation_prompt=True,
            ).input_ids

    def saved_ids(self, text: str) -> list[int] | None:
        """By tokenizer.json as it stands. A tokenizer class may replace parts of that."""
        path = self._tokenizer_source.file("tokenizer.json")
        with self._running():
            return tokenizers.Tokenizer.from_file(str(path)).encode(text).ids if path else None

    def score(self, answers: Sequence[Answer], dtype: str) -> list[Scores]:
        """Both sides read Ferrule's tokens, so one near-tie does not spoil all that follows it."""
        gc.collect()  # of the model before this one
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
            return [_score(model, answer) for answer in answers]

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


@torch.no_grad()
def _score(model: Any, answer: Answer) -> Scores:
    token_ids = torch.tensor([[*answer.prompt_ids, *answer.output_ids][:-1]])
    logprobs, best_ids, leads, spreads = [], [], [], []
    logits = model(input_ids=token_ids, use_cache=False).logits[0]
    for index, asked in enumerate(answer.logprobs):
        row = logits[index].double().log_softmax(0)
        logprobs += row[list(asked)].tolist()
        spreads.append(float(row[row.isfinite()].std()))
        if (step := index + 1 - len(answer.prompt_ids)) >= 0:
            best_ids.append(int(row.argmax()))
            leads.append(float(row.max() - row[answer.output_ids[step]]))
    return Scores(np.array(logprobs), best_ids, np.array(leads), float(np.mean(spreads)))
