"""A transformers tokenizer, from the vocabulary in a GGUF file."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from ferrule.weights.gguf.generation import TOKENS, stop_token_ids
from ferrule.weights.gguf.reader import GGUFFile

from .gguf_splitters import SPLITTERS, Splitter, is_gpt2s

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_UNSUPPORTED = (
    "metaspace.prepend_scheme",
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
)
_SPACE = "▁"
_TURN_MARKER = "<start_of_turn>"  # which Google's own files of Gemma 3 list as plain text


def build_tokenizer(file: GGUFFile, name: str) -> Any:
    kind = file.get(_KEY + "model", str)
    if kind not in ("gpt2", "gemma4", "llama"):
        raise file.error(f"its tokenizer is of kind {kind!r:.80}, not 'gpt2', 'gemma4' or 'llama'")
    if unsupported := [key for key in _UNSUPPORTED if file.metadata.get(_KEY + key)]:
        raise file.error(f"its tokenizer has {unsupported[0]}, which is not supported")
    vocabulary = _Vocabulary(file)
    if kind != "llama":
        splitter = SPLITTERS[kind] if kind == "gemma4" else _splitter(file, vocabulary)
        native, adds_bos = _with_merges(file, vocabulary, splitter), splitter.adds_bos
        roles = vocabulary.roles({})
    else:
        roles = vocabulary.roles(_SENTENCEPIECE_IDS)
        native, adds_bos = _sentencepiece(file, vocabulary, roles["unk_token"]), True
    adds = {
        role: file.get(f"{_KEY}add_{role}_token", bool, default)
        for role, default in (("bos", adds_bos), ("eos", False))
    }
    if missing := [role for role in adds if adds[role] and f"{role}_token" not in roles]:
        raise file.error(f"its tokenizer adds a {missing[0]} token, and does not say which")

    from transformers import PreTrainedTokenizerFast  # takes seconds

    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=native,
        chat_template=_chat_template(file),
        clean_up_tokenization_spaces=False,
        add_bos_token=adds["bos"],
        add_eos_token=adds["eos"],
        **roles,
    )
    wrapped.name_or_path = name  # given any earlier, it would be looked up on the hub
    return wrapped


class _Vocabulary:
    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        encoded = file.array(TOKENS, bytes)
        self.types = file.array(_KEY + "token_type", int)
        if len(self.types) != len(encoded):
            raise file.error(f"it has {len(encoded)} tokens, and types for {len(self.types)}")
        self._stop_ids = set(stop_token_ids(file, encoded))
        # Placeholders fill the vocabulary up to the embedding's rows, and must decode to nothing.
        while encoded and self.types[-1] == TokenType.UNUSED:
            del encoded[-1], self.types[-1]
        self.tokens = _decode(file, encoded)
        self.ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        if len(self.ids) != len(self.tokens):
            raise file.error(f"its token {Counter(self.tokens).most_common(1)[0][0]!r} repeats")

    def roles(self, defaults: dict[str, int]) -> dict[str, str]:
        roles = {}
        for theirs, ours in _ROLES.items():
            key = f"{_KEY}{theirs}_token_id"
            if key not in self._file.metadata and theirs not in defaults:
                continue
            token_id = self._file.get(key, int, defaults.get(theirs))
            if 0 <= token_id < len(self.tokens):
                roles[f"{ours}_token"] = self.tokens[token_id]
            elif theirs != "padding":  # which is never used, and is -1 in many files
                raise self._file.error(f"its {key}={token_id} is no id of {len(self.tokens)}")
        return roles

    def added(self) -> Iterator[AddedToken]:
        """The tokens that are matched whole, before the rest of a text is split."""
        for token_id, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            is_marker = token_id in self._stop_ids or token == _TURN_MARKER
            if is_marker or kind in (TokenType.CONTROL, TokenType.UNKNOWN):
                yield AddedToken(token, special=True, normalized=False)
            elif kind == TokenType.USER_DEFINED:
                # Older files spell the blanks in these as SentencePiece does, newer ones plainly.
                yield AddedToken(token, special=False, normalized=_SPACE in token)


def _splitter(file: GGUFFile, vocabulary: _Vocabulary) -> Splitter:
    if not (name := file.get(_KEY + "pre", str, "")):
        kinds = zip(vocabulary.tokens, vocabulary.types, strict=True)
        if is_gpt2s(token for token, kind in kinds if kind == TokenType.NORMAL):
            return SPLITTERS["gpt-2"]
        raise file.error(f"it is too old to name its pre-tokenizer ({_KEY}pre); convert it again")
    if name not in SPLITTERS:
        raise file.error(f"its pre-tokenizer ({_KEY}pre) is {name!r:.80}, which is not supported")
    return SPLITTERS[name]


def _with_merges(file: GGUFFile, vocabulary: _Vocabulary, splitter: Splitter) -> Tokenizer:
    ids, merges = vocabulary.ids, []
    for merge in _decode(file, file.array(_KEY + "merges", bytes)):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise file.error(f"its merge {merge!r:.80} does not fit its tokens")
        merges.append((left, right))
    native = Tokenizer(
        BPE(
            ids,
            merges,
            ignore_merges=splitter.prefers_whole_words,
            byte_fallback=not splitter.is_byte_level,
        )
    )
    composes = file.get(_KEY + "normalizer.nfc", bool, splitter.composes)
    steps: list[Any] = [normalizers.NFC()] if composes else []
    if splitter.is_byte_level:
        native.pre_tokenizer, native.decoder = splitter.pre_tokenizer(), decoders.ByteLevel()
    else:
        steps.append(normalizers.Replace(" ", _SPACE))
        native.decoder = decoders.Sequence(_joining())
    if steps:
        native.normalizer = normalizers.Sequence(steps)
    native.add_tokens(list(vocabulary.added()))
    return native


def _joining() -> list[Any]:
    """List the steps that make text of tokens in SentencePiece's spelling."""
    return [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]


def _sentencepiece(file: GGUFFile, vocabulary: _Vocabulary, unknown: str) -> Tokenizer:
    merges = _merges_by_score(file, vocabulary)
    native = Tokenizer(
        BPE(vocabulary.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    added = list(vocabulary.added())
    architecture = file.metadata.get("general.architecture")
    adds_space = file.get(_KEY + "add_space_prefix", bool, architecture not in ("gemma2", "gemma3"))
    native.normalizer = normalizers.Replace(" ", _SPACE)
    if architecture == "phi3":
        # Its markers swallow the blanks after them, and the text that follows gets a space anew.
        added = [
            AddedToken(each.content, special=each.special, normalized=False, rstrip=True)
            if each.content not in ("<unk>", "<s>", "<|endoftext|>")
            else each
            for each in added
        ]
        native.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), native.normalizer])
    elif adds_space:
        # A text gets a space in front even if it has one, which one Metaspace would not give it.
        native.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(" ", "first", split=False),
                pre_tokenizers.Metaspace(_SPACE, "never", split=False),
            ]
        )
    native.decoder = decoders.Sequence(_joining() + [decoders.Strip(" ", left=1)] * adds_space)
    native.add_tokens(added)
    return native


def _merges_by_score(file: GGUFFile, vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best token, and the leftmost of equals.

    So every way to cut a token into two is a merge. A longer left side has been growing from
    further left, and goes first.
    """
    scores = file.array(_KEY + "scores", float)
    if len(scores) < len(vocabulary.tokens):
        raise file.error(f"it has {len(vocabulary.tokens)} tokens, and scores for {len(scores)}")
    ranks = {
        token: -score
        for token, kind, score in zip(vocabulary.tokens, vocabulary.types, scores, strict=False)
        if kind == TokenType.NORMAL
    }
    if len(set(ranks.values())) == 1:  # converted without tokenizer.model, which has the scores
        ranks = {token: vocabulary.ids[token] for token in ranks}
    merges = [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return sorted(merges, key=lambda pair: (ranks["".join(pair)], -len(pair[0]), -len(pair[1])))


def _chat_template(file: GGUFFile) -> str | dict[str, str] | None:
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": file.get(key, str)
        for key in file.metadata
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    return templates if templates.keys() - {"default"} else templates.get("default")


def _decode(file: GGUFFile, encoded: list[bytes]) -> list[str]:
    try:
        return [each.decode() for each in encoded]
    except UnicodeDecodeError as error:
        raise file.error(f"its vocabulary has {error.object!r:.80}, which is not UTF-8") from None
