"""Checking a call of a pooling model, and making its parts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ferrule.api.pooling_params import PoolingParams
from ferrule.backend.layout import Ints
from ferrule.text import checks
from ferrule.text.batches import Tokenization, lowercase_all
from ferrule.text.chat import check_chat_template, template_variables
from ferrule.text.checks import InputError
from ferrule.text.prompts import check_token_ids, require
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.protocol import WorkerInfo
from ferrule.worker.texts import Floats, Texts

from . import encoding, results
from .options import check_params, check_tokenization, find_prompt
from .parts import Finished, Part

_PARTS_PER_REPLICA = 4
_WAYS_IN = {
    "embed": "embed (/v1/embeddings)",
    "classify": "classify (/classify) or score (/score, /v1/rerank)",
    "token_embed": "encode (/pooling)",
    "token_classify": "encode (/pooling)",
}


class PoolingInputs:
    """Checks calls and cuts them into parts. Several threads may use it at once."""

    def __init__(
        self, name: str, info: WorkerInfo, tokenizer: Tokenizer | None, template: str | None
    ) -> None:
        assert info.pooling
        self.recipe, self._name, self._info = info.pooling, name, info
        self._tokenizer, self._template = tokenizer, template
        if tokenizer and self.recipe.lowercases:
            lowercase_all(tokenizer)

    @property
    def way_in(self) -> str:
        return _WAYS_IN[self.recipe.task]

    @property
    def window(self) -> int:
        """How many of a call's parts are under way at once: enough to keep each replica busy."""
        return _PARTS_PER_REPLICA * -(-self._info.max_num_seqs // self._info.limits.max_num_seqs)

    def require_task(self, task: str | None) -> None:
        if task is not None and task != (own := self.recipe.task):
            raise InputError(
                f"the task of {self._name!r} is {own!r}, not {checks.show(task)}; use "
                f"{self.way_in}, or start it with convert or pooler_config",
                "task",
            )

    def parts(
        self, name: str, prompts: Sequence[Any], params: Any = None, tokenization: Any = None
    ) -> list[Part]:
        """`params` is one `PoolingParams` for all, or a list with one for each."""
        how, items = self._tokenization(tokenization), self._items(name, prompts)
        runs: Iterable[tuple[Any, int]] = [(params, len(items))]
        if isinstance(params, list | tuple):
            if len(params) != len(items):
                problem = f"pooling_params has {len(params)} entries for {len(items)} prompts"
                raise InputError(f"{problem}; pass one for each", "pooling_params")
            runs = ((each, len(list(run))) for each, run in groupby(params))
        parts, first = list[Part](), 0
        for given, count in runs:
            checked, own = self._params(given), items[first : first + count]
            prompt = find_prompt(self.recipe, checked.prompt_name)
            whole = Part(name=name, first=first, items=own, params=checked, prompt=prompt, how=how)
            parts += whole.cut(self._info.limits)
            first += count
        return parts

    def score_parts(
        self,
        queries: tuple[str, Any],
        documents: tuple[str, Any],
        params: PoolingParams | None = None,
        tokenization: Any = None,
        *,
        template: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        instruction: str | None = None,
    ) -> list[Part]:
        """Each side is an argument's name and its texts. There is one query, or one for each."""
        recipe, checked, how = self.recipe, self._params(params), self._tokenization(tokenization)
        if recipe.task != "embed" and (recipe.task != "classify" or recipe.width != 1):
            raise InputError(
                f"{self._name!r} gives {recipe.width} numbers for the task {recipe.task!r}, and "
                f"a score needs an embedder or a classifier with one label; use "
                f"{self.way_in.partition(' or ')[0]}"
            )
        left, right = (_texts(*side) for side in (queries, documents))
        if len(left) not in (1, len(right)):
            raise InputError(
                f"{queries[0]} has {len(left)} texts and {documents[0]} has {len(right)}; pass one "
                "query, or one for each document",
                queries[0],
            )
        limits = tuple(
            checks.integer(key, (tokenization or {}).get(key) or 0, 0)
            for key in ("max_tokens_per_query", "max_tokens_per_doc")
        )
        if template is not None:
            check_chat_template(require(self._tokenizer, "chat_template"), template)
        if template := template or self._template:
            how = replace(how, template=template)
        if template_options:
            if how.template is None:
                problem = "chat_template_kwargs is for a model whose texts go through a template"
                raise InputError(f"{problem}; leave it out", "chat_template_kwargs")
            variables = template_variables(require(self._tokenizer, "a template"), template_options)
            how = replace(how, template_options={**how.template_options, **variables})

        role, steps = "query" * recipe.embeds, self._info.limits
        asked = (
            find_prompt(recipe, checked.prompt_name, role) if instruction is None else instruction
        )
        whole = Part(name=documents[0], items=right, params=checked, prompt=asked, how=how)
        if recipe.embeds:
            query = replace(whole, name=queries[0], items=left, max_tokens=limits[:1])
            prompt = find_prompt(recipe, None, "document")
            document = replace(whole, prompt=prompt, max_tokens=limits[1:])
            return [*query.cut(steps), *document.cut(steps)]
        pairs = list(zip(left * len(right) if len(left) == 1 else left, right, strict=True))
        return [*replace(whole, items=pairs, max_tokens=limits).cut(steps)]

    def encode(self, part: Part) -> Texts:
        return encoding.encode(part, self.recipe, self._tokenizer, self._info.max_model_len)

    def finish(self, part: Part, texts: Texts, rows: Floats) -> Finished:
        return results.finish(part, texts, rows, self.recipe, self._info.dtype)

    def _items(self, name: str, prompts: Sequence[Any]) -> Sequence[Any]:
        if set(map(type, prompts)) <= {str}:
            return prompts
        return [self._item(f"{name}[{index}]", each) for index, each in enumerate(prompts)]

    def _item(self, name: str, prompt: Any) -> str | Ints:
        if isinstance(prompt, Mapping):
            for key in prompt.keys() - {"cache_salt"}:
                checks.choice(f"a key of {name}", key, ("prompt", "prompt_token_ids"))
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if isinstance(prompt, str):
            return str(prompt)
        if not isinstance(prompt, list | tuple) and not hasattr(prompt, "tolist"):
            raise checks.invalid(name, prompt, "a string, or a list of token ids")
        return check_token_ids(name, prompt, self._info.vocab_size)

    def _params(self, given: object) -> PoolingParams:
        params = check_params(self.recipe, given)
        self.require_task(params.task)
        return params

    def _tokenization(self, given: object) -> Tokenization:
        how = check_tokenization(self.recipe, given, self._info.max_model_len)
        if (template_options := self.recipe.template_options) is None or not self._tokenizer:
            return how
        template = self._template or self._tokenizer.wrapped.get_chat_template()
        return replace(how, template=template, template_options=template_options)


def _texts(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else checks.items(name, given)
    if set(map(type, texts)) <= {str}:
        return texts
    return [str(checks.text(f"{name}[{i}]", x, may_be_empty=True)) for i, x in enumerate(texts)]
