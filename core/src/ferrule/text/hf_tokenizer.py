"""A transformers tokenizer, from the files of a Hugging Face model."""

from pathlib import Path
from typing import Any

from ferrule.weights.source import ModelSource

from .gguf_splitters import SPLITTERS

# Tekken has 1,000 special tokens, and then the bytes in order. These spell bytes 0 and 255.
_TEKKEN_IDS = {"Ā": 1000, "ÿ": 1255}


def load_hf_tokenizer(source: ModelSource, *, trust_remote_code: bool) -> Any:
    """Load the tokenizer that gives the ids of the model's tokenizer.json or tekken.json.

    `AutoTokenizer` alone would not: its classes keep the vocabulary and rebuild all the rest.
    """
    from transformers import PreTrainedTokenizerFast  # takes seconds

    config = source.json("tokenizer_config.json") or {}
    own_code = config.get("auto_map") or {}
    by_class = None
    if "AutoTokenizer" in own_code or isinstance(own_code, list):
        by_class = load_auto_tokenizer(source, trust_remote_code=trust_remote_code)
        if not type(by_class).__module__.startswith("transformers."):
            return by_class

    if source.file("tokenizer.json"):
        tokenizer = _from_pretrained(PreTrainedTokenizerFast, source)
        if tokenizer.eos_token is None and source.file("config.json"):
            # GPT-2's files, among others, leave the special tokens to the class's defaults.
            by_class = by_class or load_auto_tokenizer(source, trust_remote_code=trust_remote_code)
            vocabulary, roles = tokenizer.get_vocab(), by_class.special_tokens_map.items()
            tokenizer.add_special_tokens({role: each for role, each in roles if each in vocabulary})
        _mend_tekken_regex(tokenizer.backend_tokenizer)
        return tokenizer
    if tekken := source.file("tekken.json"):
        from transformers.integrations.mistral import convert_tekken_tokenizer

        template = None if source.file("chat_template.jinja") else config.get("chat_template")
        tokenizer = convert_tekken_tokenizer(str(tekken), template)
        tokenizer.name_or_path, tokenizer.add_bos_token = source.name, True
        return tokenizer
    return by_class or load_auto_tokenizer(source, trust_remote_code=trust_remote_code)


def load_auto_tokenizer(source: ModelSource, *, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    return _from_pretrained(AutoTokenizer, source, trust_remote_code=trust_remote_code)


def _from_pretrained(kind: Any, source: ModelSource, **options: Any) -> Any:
    folder = Path(source.name).expanduser()
    tokenizer = kind.from_pretrained(
        folder if folder.is_dir() else source.name,
        revision=source.revision,
        cache_dir=source.download_dir,
        token=source.token,
        # transformers goes by the model's type, and would ruin Mistral's SentencePiece models.
        # Naming the option also keeps out mistral_common's class, which has no chat template.
        fix_mistral_regex=False,
        **options,
    )
    # transformers keeps the BOM of a template's file, which would begin every prompt.
    if isinstance(template := getattr(tokenizer, "chat_template", None), dict):
        tokenizer.chat_template = {name: x.removeprefix("\ufeff") for name, x in template.items()}
    elif isinstance(template, str):
        tokenizer.chat_template = template.removeprefix("\ufeff")
    return tokenizer


def _mend_tekken_regex(native: Any) -> None:
    """Older conversions of tekken.json hold Llama 3's regex, which splits no word at a capital."""
    is_tekken = all(native.token_to_id(token) == i for token, i in _TEKKEN_IDS.items())
    if is_tekken and len(native.pre_tokenizer.pre_tokenize_str("camelCase")) == 1:
        native.pre_tokenizer = SPLITTERS["tekken"].pre_tokenizer()
