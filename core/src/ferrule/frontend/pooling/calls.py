"""A call's texts in parts of about one step, which are tokenised, run and finished side by side."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from ferrule.api.pooling_params import PoolingParams
from ferrule.backend.layout import Ints
from ferrule.text import checks
from ferrule.text.batches import Tokenization, Tokens, shorten, tokenize
from ferrule.text.chat import check_chat_template, template_variables
from ferrule.text.checks import ContextLengthError, InputError
from ferrule.text.prompts import check_token_ids, require
from ferrule.text.tokenizer import Tokenizer
from ferrule.worker.protocol import WorkerInfo
from ferrule.worker.texts import Floats, Texts, starts_of

_CHARS_PER_TOKEN = 4
_PARTS_PER_REPLICA = 4
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_TOKENIZATION_KEYS = (
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
    *("truncation", "max_length", "max_tokens_per_query", "max_tokens_per_doc"),
)
_WAYS_IN = {
    "embed": "embed (/v1/embeddings)",
    "classify": "classify (/classify) or score (/score, /v1/rerank)",
    "token_embed": "encode (/pooling)",
    "token_classify": "encode (/pooling)",
}


@dataclass(frozen=True, kw_only=True)
class Part:
    """Some consecutive texts, pairs or lists of token ids.

    Attributes:
        name: Of the argument that they are from, and `first` their place in it.
        max_tokens: For the text, or each of a pair, before the special tokens. 0 is no limit.
        label: How errors name a text, with `{}` for its place, if not as an entry of `name`.
    """

    name: str
    first: int = 0
    items: Sequence[Any]
    params: PoolingParams
    prompt: str
    how: Tokenization
    max_tokens: tuple[int, ...] = ()
    label: str = ""

    def name_of(self, index: int) -> str:
        return (self.label or self.name + "[{}]").format(self.first + index)

    def describe(self, index: int) -> str:
        item = self.items[index]
        shown = item[-1] if isinstance(item, tuple) else item
        return self.name_of(index) + (f" ({checks.show(shown)})" if isinstance(shown, str) else "")


class Finished(NamedTuple):
    part: Part
    texts: Texts
    rows: Floats

    def split(self, *, by_token: bool) -> Iterator[tuple[Floats, Ints]]:
        """Each text's numbers, and its token ids."""
        for index, (start, stop) in enumerate(pairwise(self.texts.starts.tolist())):
            own = self.rows[start:stop] if by_token else self.rows[index]
            yield own, self.texts.token_ids[start:stop]


class PoolingInputs:
    """Checks calls and cuts them into parts. Several threads may use it at once."""

    def __init__(
        self, name: str, info: WorkerInfo, tokenizer: Tokenizer | None, template: str | None
    ) -> None:
        assert info.pooling
        self.recipe, self._name, self._info = info.pooling, name, info
        self._tokenizer, self._template = tokenizer, template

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
            prompt = self._prompt(checked.prompt_name)
            whole = Part(name=name, first=first, items=own, params=checked, prompt=prompt, how=how)
            parts += self._cut(whole)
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

        whole = Part(name=documents[0], items=right, params=checked, prompt="", how=how)
        asked = self._prompt(checked.prompt_name, "query") if instruction is None else instruction
        if recipe.embeds:
            query = replace(whole, name=queries[0], items=left, prompt=asked, max_tokens=limits[:1])
            document = replace(whole, prompt=self._prompt(None, *_DOCUMENT_PROMPTS))
            return self._cut(query) + self._cut(replace(document, max_tokens=limits[1:]))
        if instruction is None:
            asked = self._prompt(checked.prompt_name)
        pairs = list(zip(left * len(right) if len(left) == 1 else left, right, strict=True))
        return self._cut(replace(whole, items=pairs, prompt=asked, max_tokens=limits))

    def scores(self, done: Sequence[Finished]) -> Floats:
        """Of all that `score_parts` gave. An embedder's are cosines."""
        if not done:
            return np.empty(0, np.float32)
        if not self.recipe.embeds:
            return np.concatenate([each.rows[:, 0] for each in done])
        rows = _normalize(np.concatenate([each.rows for each in done]))
        num_queries = sum(len(x.rows) for x in done if x.part.name == done[0].part.name)
        return (rows[:num_queries] * rows[num_queries:]).sum(1)

    def encode(self, part: Part) -> Texts:
        """Tokenise a part. Raises `InputError` for a text that cannot run."""
        num_skipped = 0
        if isinstance(part.items[0], np.ndarray):
            limit, keeps_end = part.how.limit, part.how.keeps_end
            cut = slice(-limit, None) if limit and keeps_end else slice(limit)
            tokens = Tokens.join([ids[cut].tolist() for ids in part.items])
        else:
            tokenizer = require(self._tokenizer, "a text")
            tokens = tokenize(tokenizer, self._prepared(tokenizer, part), part.prompt, part.how)
            if part.prompt and not self.recipe.includes_prompt and part.how.template is None:
                own = tokenize(tokenizer, [part.prompt], "", part.how).token_ids.tolist()
                num_skipped = len(own) - bool(own and own[-1] in tokenizer.special_ids)
        self._check_lens(part, tokens.lens)
        skipped = np.full(len(part.items), num_skipped, np.int32)
        return Texts(tokens.token_ids, tokens.type_ids, starts_of(tokens.lens), skipped)

    def finish(self, part: Part, texts: Texts, rows: Floats) -> Finished:
        """Cut the engine's rows to their dimensions, and apply the activation."""
        recipe, params = self.recipe, part.params
        if not np.isfinite(rows).all():
            row = int(np.isfinite(rows).all(1).argmin())
            index = int(texts.starts.searchsorted(row, "right")) - 1 if recipe.is_by_token else row
            raise InputError(
                f"the model gave numbers that are not finite for {part.describe(index)}; its "
                f"weights are damaged, or overflow {self._info.dtype}: try dtype='float32'",
                part.name,
            )
        activation = recipe.activation
        if params.use_activation is False:
            activation = "identity"
        elif params.use_activation and recipe.embeds:
            activation = "normalize"
        kept = rows[:, : self.width(params)]
        return Finished(part, texts, np.ascontiguousarray(_ACTIVATIONS[activation](kept)))

    def width(self, params: PoolingParams) -> int:
        return params.dimensions or self.recipe.dimensions or self.recipe.width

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

    def _cut(self, whole: Part) -> list[Part]:
        most_chars = _CHARS_PER_TOKEN * self._info.limits.max_num_tokens
        parts, first = [], whole.first
        for kind, run in groupby(whole.items, type):
            items = list(run)
            sizes = map(len, items) if kind is not tuple else (len(q) + len(d) for q, d in items)
            ends = np.fromiter(sizes, np.int64, len(items)).cumsum()
            ends *= _CHARS_PER_TOKEN if kind is np.ndarray else 1
            start = 0
            while start < len(items):
                stop = int(
                    ends.searchsorted((ends[start - 1] if start else 0) + most_chars, "right")
                )
                stop = min(max(stop, start + 1), start + self._info.limits.max_num_seqs)
                parts.append(replace(whole, first=first + start, items=items[start:stop]))
                start = stop
            first += len(items)
        return parts

    def _prepared(self, tokenizer: Tokenizer, part: Part) -> Sequence[Any]:
        """The texts, checked, and as the model's own code would hand them to the tokenizer."""
        are_pairs = isinstance(part.items[0], tuple)
        sides = (
            [list(side) for side in zip(*part.items, strict=True)] if are_pairs else [part.items]
        )
        for side in sides:
            if not all(map(str.isascii, side)):
                for index, text in enumerate(side):
                    checks.text(part.name_of(index), text, may_be_empty=True)
        if self.recipe.lowercases:
            sides = [list(map(str.lower, side)) for side in sides]
        for index, limit in enumerate(part.max_tokens):
            if limit:
                sides[index] = shorten(tokenizer, sides[index], limit, part.how.keeps_end)
        if are_pairs and self.recipe.score_token_ids and part.how.template is None:
            return list(map(str.__add__, *sides))  # a language model has no mark between the two
        return list(zip(*sides, strict=True)) if are_pairs else sides[0]

    def _check_lens(self, part: Part, lens: Any) -> None:
        limit = self._info.max_model_len
        if lens.max() > limit:
            index = int((lens > limit).argmax())
            with_query = " with its query" * isinstance(part.items[index], tuple)
            raise ContextLengthError(
                f"{part.describe(index)} has {lens[index]} tokens{with_query}, and the maximum "
                f"context length is {limit} tokens; split or shorten it, or have it cut with "
                + ("--truncate" if part.label else "truncate_prompt_tokens=-1"),
                part.name,
                int(lens[index]),
                limit,
            )
        if not lens.all():
            raise InputError(
                f"{part.describe(int(lens.argmin()))} has no tokens, and this model's tokenizer "
                "adds none; leave it out",
                part.name,
            )

    def _params(self, given: object) -> PoolingParams:
        if given is not None and not isinstance(given, PoolingParams):
            raise checks.invalid("pooling_params", given, "a PoolingParams")
        params, recipe = given.clone() if given else PoolingParams(), self.recipe
        self.require_task(params.task)
        if params.dimensions and not recipe.embeds:
            raise InputError("dimensions is for embeddings, not scores; leave it out", "dimensions")
        if params.dimensions and params.dimensions != recipe.width:
            checks.integer("dimensions", params.dimensions, 1, recipe.width)
            if (allowed := recipe.allowed_dimensions) and params.dimensions not in allowed:
                raise checks.invalid("dimensions", params.dimensions, f"one of {list(allowed)}")
        return params

    def _prompt(self, name: str | None, *usual: str) -> str:
        prompts = self.recipe.prompts
        if name is None:
            prompt = next((prompts[x] for x in usual if prompts.get(x)), self.recipe.default_prompt)
        elif name in prompts or name in ("query", "document"):
            aliases = _DOCUMENT_PROMPTS if name == "document" else (name,)
            prompt = next((prompts[alias] for alias in aliases if prompts.get(alias)), "")
        else:
            prompt = checks.choice("prompt_name", name, {"query": "", "document": ""} | prompts)
        return prompt.lower() if self.recipe.lowercases else prompt

    def _tokenization(self, given: object) -> Tokenization:
        listed = {} if given is None else checks.mapping("tokenization_kwargs", given)
        options = {key: value for key, value in listed.items() if value is not None}
        for key in options:
            checks.choice("a key of tokenization_kwargs", key, _TOKENIZATION_KEYS)
        most, limit = self._info.max_model_len, options.get("truncate_prompt_tokens")
        if limit is None and checks.flag("truncation", options.get("truncation", False)):
            limit = options.get("max_length", -1)
        elif "max_length" in options:
            raise InputError("max_length needs truncation=True", "tokenization_kwargs")
        elif limit is None and options.get("max_tokens_per_doc"):
            limit = -1
        if limit is not None:
            is_most = checks.integer("truncate_prompt_tokens", limit) == -1
            limit = most if is_most else checks.integer("truncate_prompt_tokens", limit, 1, most)
        side = checks.choice("truncation_side", options.get("truncation_side", "right"), _SIDES)
        how = Tokenization(
            limit=limit,
            keeps_end=side == "left",
            add_special_tokens=checks.flag(
                "add_special_tokens", options.get("add_special_tokens", True)
            ),
        )
        if (template_options := self.recipe.template_options) is None or not self._tokenizer:
            return how
        template = self._template or self._tokenizer.wrapped.get_chat_template()
        return replace(how, template=template, template_options=template_options)


def _texts(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else checks.items(name, given)
    if set(map(type, texts)) <= {str}:
        return texts
    return [str(checks.text(f"{name}[{i}]", x, may_be_empty=True)) for i, x in enumerate(texts)]


def _normalize(rows: Floats) -> Floats:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-12))


def _softmax(rows: Floats) -> Floats:
    weights = np.exp(rows - rows.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


_SIDES = ("right", "left")
_ACTIVATIONS: dict[str, Any] = {
    "identity": lambda rows: rows,
    "normalize": _normalize,
    "sigmoid": lambda rows: np.exp(-np.logaddexp(0, -rows)),
    "softmax": _softmax,
    "tanh": np.tanh,
}
