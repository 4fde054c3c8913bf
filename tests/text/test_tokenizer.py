"""Loading a model's tokenizer, against the `tokenizers` library's reading of the same file."""

import base64
import json

import pytest
import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.source import ModelSource
from tests.gguf.texts import varied_texts
from tests.support.text import (
    PYTHIA,
    SMOL,
    hub_tokenizer,
    sentencepiece_tokenizer,
    write_tiny_model,
)

WHOLE_WORDS = r" ?\p{L}+|\p{N}{1,3}|\s+|."
CASED_WORDS = r" ?\p{Lu}*\p{Ll}+|\p{N}{1,3}|\s+|."


def load(folder):
    return Tokenizer.load(ModelSource(str(folder)), trust_remote_code=False)


def assert_follows(tokenizer, path):
    saved = tokenizers.Tokenizer.from_file(str(path))
    for text in ["Steps:\n\n1. Mix", "x =  12", " a</s>a", *varied_texts()]:
        assert tokenizer.encode(text, add_special_tokens=True) == saved.encode(text).ids, repr(text)


@pytest.mark.parametrize("name", [SMOL, PYTHIA, "openai-community/gpt2"])
def test_a_real_tokenizer_gives_its_files_ids(name):
    assert_follows(hub_tokenizer(name), ModelSource(name).file("tokenizer.json"))
    assert hub_tokenizer(name).eos_token_id in hub_tokenizer(name).special_ids


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_an_older_sentencepiece_file_keeps_its_normalizer(tmp_path, model_type):
    sentencepiece_tokenizer().wrapped.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    saved = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    saved.normalizer, saved.pre_tokenizer = normalizers.Sequence(steps), None
    saved.save(path)
    assert_follows(load(tmp_path), path)


@pytest.mark.parametrize("name", ["chat_template.jinja", "additional_chat_templates/rag.jinja"])
def test_a_templates_bom_is_no_part_of_it(tmp_path, name):
    sentencepiece_tokenizer().wrapped.save_pretrained(tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    for each in ("chat_template.jinja", name):
        (tmp_path / each).write_text("{{ messages }}", encoding="utf-8-sig")
    found = load(tmp_path).wrapped.chat_template
    assert {*(found.values() if "rag" in name else [found])} == {"{{ messages }}"}


def save_byte_level(folder, num_special_tokens, regex):
    """With 1,000 special tokens it is laid out as tekken is."""
    specials = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{i}>" for i in range(3, num_special_tokens))]
    tokens = [*specials, *(bytes_to_unicode()[byte] for byte in range(256)), "aB", "12"]
    native = tokenizers.Tokenizer(BPE({t: i for i, t in enumerate(tokens)}, [(*"aB",), (*"12",)]))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(regex), "isolated")
    native.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    native.decoder = decoders.ByteLevel()
    native.add_special_tokens(specials)
    PreTrainedTokenizerFast(tokenizer_object=native, eos_token="</s>").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))


@pytest.mark.parametrize(
    ("num_special_tokens", "regex", "expected"),
    [(1000, WHOLE_WORDS, "a B 1 2"), (1000, CASED_WORDS, "a B 12"), (3, WHOLE_WORDS, "aB 12")],
)
def test_only_tekkens_wrong_regex_is_mended(tmp_path, num_special_tokens, regex, expected):
    save_byte_level(tmp_path, num_special_tokens, regex)
    assert load(tmp_path).wrapped.tokenize("aB12") == expected.split()


@pytest.fixture
def tekken(tmp_path):
    """A folder as Mistral publishes them, with no tokenizer.json."""
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
    saved = {
        "config": {"pattern": CASED_WORDS, "default_num_special_tokens": 10, "version": "v7"},
        "special_tokens": [{"rank": i, "token_str": each} for i, each in enumerate(specials)],
        "vocab": [{"token_bytes": base64.b64encode(each).decode()} for each in tokens],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(saved))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}")
    return tmp_path


def test_tekken_json_is_enough(tekken):
    tokenizer = load(tekken)
    assert tokenizer.encode("abA[INST]", add_special_tokens=True) == [1, 266, 10 + ord("A"), 3]
    assert (tokenizer.eos_token_id, tokenizer.special_ids) == (2, set(range(10)))
    assert tokenizer.wrapped.chat_template == "{{ bos_token }}"


def test_tokenizer_json_wins_over_tekken_json(tekken):
    save_byte_level(tekken, 3, WHOLE_WORDS)
    assert_follows(load(tekken), tekken / "tokenizer.json")


def test_a_config_that_transformers_refuses_is_nothing_to_the_tokenizer(tmp_path):
    sentencepiece_tokenizer().wrapped.save_pretrained(write_tiny_model(tmp_path))
    config = {"model_type": "phi3", "rope_scaling": {"type": "su"}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-16")
    assert_follows(load(tmp_path), tmp_path / "tokenizer.json")


@pytest.mark.parametrize("name", ["openai-community/gpt2", None])
def test_tokens_bytes_join_to_the_texts(name):
    tokenizer = hub_tokenizer(name) if name else sentencepiece_tokenizer()
    for text in ["é你好 🙂\ufffd", *varied_texts(count=20)]:
        token_ids = tokenizer.encode("a" + text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, token_ids)).lstrip() == f"a{text}".encode()
    last_byte = tokenizer.wrapped.convert_tokens_to_ids("ÿ" if name else "<0xFF>")
    assert tokenizer.token_bytes(last_byte) == b"\xff"
