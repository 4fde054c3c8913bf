"""Tokenizers made from metadata, against those that the metadata was made from."""

import io
import json
import random

import pytest
import sentencepiece
from tokenizers.decoders import ByteLevel

from ferrule.text.chat import render_chat
from ferrule.text.gguf_splitters import SPLITTERS
from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.source import ModelSource
from tests.gguf.files import byte_level_vocabulary, tiny_vocabulary, write
from tests.gguf.texts import varied_texts
from tests.support.hub import PYTHIA_14M, SMOL, model_folder
from tests.support.text import hub_tokenizer

CHAT = [{"role": "user", "content": "Why is 2 + 2 = 4?\n"}]


@pytest.fixture
def load(tmp_path):
    def load(metadata):
        source = ModelSource(str(write(tmp_path / "a.gguf", metadata)))
        return Tokenizer.load(source, trust_remote_code=False)

    return load


def assert_same(ours, original):
    for text in varied_texts(list(original.get_added_vocab())[:4]):
        token_ids = original.encode(text)
        assert ours.encode(text, add_special_tokens=True) == token_ids, repr(text)
        for skip in (False, True):
            expected = original.backend_tokenizer.decode(token_ids, skip_special_tokens=skip)
            assert ours.decode(token_ids, skip_special_tokens=skip) == expected


@pytest.mark.parametrize(("name", "pre"), [(SMOL, "smollm"), (PYTHIA_14M, "olmo")])
def test_a_real_byte_level_tokenizer(load, name, pre):
    from transformers import PreTrainedTokenizerFast

    original = PreTrainedTokenizerFast.from_pretrained(model_folder(name))
    ours = load(byte_level_vocabulary(original, pre))
    assert_same(ours, original)
    assert ours.is_byte_level
    if original.chat_template:
        expected = original.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
        assert render_chat(CHAT, ours)["prompt_token_ids"] == expected


@pytest.mark.parametrize(
    ("kind", "pre"),
    [
        ("Qwen2Tokenizer", "qwen2"),
        ("Qwen3_5Tokenizer", "qwen35"),
        ("GPT2Tokenizer", "gpt-2"),
        ("CohereTokenizer", "command-r"),
    ],
)
def test_the_splitting_of_transformers_own_class(load, kind, pre):
    """The vocabulary is learnt with no splitting, so its merges cross any cut that is missed."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(varied_texts(), trainer)
    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]
    original = getattr(transformers, kind)(vocab=learner.get_vocab(), merges=merges)
    original.add_tokens(["<think>"])
    composes = {"tokenizer.ggml.normalizer.nfc": True} if pre == "qwen35" else {}
    adds = {"tokenizer.ggml.add_bos_token": bool(original.encode(""))}
    assert_same(load(byte_level_vocabulary(original, pre) | composes | adds), original)


def test_every_rule_compiles_and_loses_no_text():
    decode, texts = ByteLevel().decode, varied_texts(count=20)
    for splitter in set(SPLITTERS.values()):
        cut = splitter.pre_tokenizer().pre_tokenize_str
        assert [decode([word for word, _ in cut(text)]) for text in texts] == texts


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("kimi-k2", "abc你好camelCase1234", "abc 你好 camel Case 123 4"),
        ("tekken-num3", "a1234567", "a 1 234 567"),
        ("superbpe", "a-b1234567", "a-b 1 234 567"),
        ("deepseek-v3", "x.y1234日本語abc", "x .y 123 4 日本語 abc"),
        ("viking", "a-b,c12", "a-b , c 1 2"),
        ("ufakzeka", "Ali'de", "Ali 'de"),
    ],
)
def test_a_rule_cuts_where_its_original_does(pre, text, words):
    cut = SPLITTERS[pre].pre_tokenizer().pre_tokenize_str(text)
    assert [ByteLevel().decode([word]) for word, _ in cut] == words.split()


def test_a_file_that_names_no_rule_loads_only_if_its_tokens_show_gpt2s(load):
    gpt2, smol = (hub_tokenizer(name).wrapped for name in ("openai-community/gpt2", SMOL))
    assert_same(load(byte_level_vocabulary(gpt2, None)), gpt2)
    with pytest.raises(ValueError, match="too old to name its pre-tokenizer"):
        load(byte_level_vocabulary(smol, None))


@pytest.mark.parametrize("kind", [{"model": "gemma4"}, {"model": "gpt2", "pre": "sarvam-moe"}])
def test_merges_of_tokens_in_sentencepieces_spelling(load, kind):
    from transformers import GemmaTokenizer

    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{i:02X}>" for i in range(256))]
    merges = [("▁", "▁"), ("\n", "\n"), ("t", "h"), ("▁", "th")]
    tokens += [*"▁\nthe", *map("".join, merges)]
    original = GemmaTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=merges)
    types = [3] * 5 + [6] * 256 + [1] * 9
    fields = kind | {"tokens": tokens, "token_type": types, "merges": [*map(" ".join, merges)]}
    assert_same(load({f"tokenizer.ggml.{key}": value for key, value in fields.items()}), original)


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_model(load, adds_space):
    saved = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(varied_texts(count=1000)),
        model_writer=saved,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        character_coverage=0.98,
        add_dummy_prefix=adds_space,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    ids = list(range(len(original)))
    ours = load(
        {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": original.id_to_piece(ids),
            "tokenizer.ggml.scores": original.get_score(ids),
            "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (len(ids) - 259),
            "tokenizer.ggml.add_space_prefix": adds_space,
        }
    )
    assert ours.has_byte_fallback
    for text in varied_texts():
        token_ids = original.encode(text, add_bos=True)
        assert ours.encode(text, add_special_tokens=True) == token_ids, repr(text)
        assert ours.decode(token_ids, skip_special_tokens=True) == text


@pytest.mark.parametrize(
    ("bos", "eos", "expected"),
    [(None, None, "<s> ▁ab"), (False, None, "▁ab"), (True, True, "<s> ▁ab </s>")],
)
def test_what_is_added_to_a_text(load, bos, eos, expected):
    flags = {"tokenizer.ggml.add_bos_token": bos, "tokenizer.ggml.add_eos_token": eos}
    tokenizer = load(tiny_vocabulary() | flags)
    token_ids = tokenizer.encode("ab", add_special_tokens=True)
    assert tokenizer.wrapped.convert_ids_to_tokens(token_ids) == expected.split()


def test_a_chat_has_one_bos_and_no_space_after_it(load):
    tokenizer = load(tiny_vocabulary() | {"tokenizer.chat_template.tool_use": "{{ 'c' }}"})
    chat = [{"role": "user", "content": "ab ab"}]
    for tools, expected in ((None, ["<s>", "ab", "▁ab"]), ([{}], ["▁", "c"])):
        token_ids = render_chat(chat, tokenizer, tools=tools)["prompt_token_ids"]
        assert tokenizer.wrapped.convert_ids_to_tokens(token_ids) == expected


def test_placeholders_decode_to_nothing(load):
    assert load(tiny_vocabulary()).decode([5, 63, 6]) == "ab"


BYTE_LEVEL = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "has no tokenizer.ggml.model"),
        ({"model": "rwkv"}, "is of kind 'rwkv'"),
        (BYTE_LEVEL | {"pre": "soprano"}, "pre-tokenizer .* is 'soprano', which is not supp"),
        (BYTE_LEVEL | {"pre": None}, "too old to name its pre-tokenizer"),
        (BYTE_LEVEL | {"merges": ["a c"]}, "merge 'a c' does not fit its tokens"),
        (BYTE_LEVEL | {"merges": ["a"]}, "merge 'a' does not fit its tokens"),
        (BYTE_LEVEL | {"add_bos_token": True}, "adds a bos token, and does not say which"),
        ({"remove_extra_whitespaces": True}, "has remove_extra_whitespaces"),
        ({"bos_token_id": 99}, "bos_token_id=99 is no id"),
        ({"token_type": [1, 1]}, "64 tokens, and types for 2"),
        ({"scores": [1.0]}, "scores for 1"),
        ({"scores": ["high"]}, "not an array of float"),
        ({"tokens": ["a"] * 64}, "token 'a' repeats"),
        ({"tokens": [b"\xff"] * 64}, "which is not UTF-8"),
    ],
)
def test_a_refusal_names_the_cause_and_the_way_out(load, changes, message):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    with pytest.raises(ValueError, match=f"{message}.*name another with tokenizer="):
        load(tiny_vocabulary() | changes)


def test_a_damaged_vocabulary_loads_or_is_refused(tmp_path):
    path, rng, messages = write(tmp_path / "a.gguf", tiny_vocabulary(20)), random.Random(0), []
    whole = path.read_bytes()
    for _ in range(400):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + bytes([rng.choice(b"\0\1\3\5 a\xff")]) + whole[at + 1 :])
        try:
            Tokenizer.load(ModelSource(str(path)), trust_remote_code=False)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert all(str(path) in message for message in messages)


@pytest.mark.parametrize(("blanks", "kind"), [("▁▁", 1), ("▁▁", 4), ("  ", 4)])
def test_gemmas_vocabulary_as_each_converter_writes_it(load, blanks, kind):
    """Google's own files have no add_space_prefix, and give the turn markers the plain type."""
    tokens = ["<unk>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", blanks, *"▁ab", "▁a"]
    tokenizer = load(
        {
            "general.architecture": "gemma3",
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": tokens,
            "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, kind, 1, 1, 1, 1],
            "tokenizer.ggml.scores": [0.0] * 6 + [-3.0, -4.0, -5.0, -1.0],
        }
    )
    text = "a  a a<start_of_turn>b<end_of_turn>"
    token_ids = tokenizer.encode(text, add_special_tokens=True)
    assert token_ids == [1, 7, 5, 7, 9, 3, 8, 4]
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == "a  a ab"
