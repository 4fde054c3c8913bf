"""Tokenizers and a tiny model for the tests of the text layer, the API and the commands."""

import functools
import json

from ferrule.text.tokenizer import Tokenizer
from ferrule.weights.source import ModelSource

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-14m"


@functools.cache
def hub_tokenizer(name):
    return Tokenizer.load(ModelSource(name), trust_remote_code=False)


@functools.cache
def sentencepiece_tokenizer():
    """Llama 2's kind: it adds BOS, drops a text's first space, and spells rare text in bytes."""
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefHi():", "▁▁", "▁a", "▁f", "▁H", "▁Hi"]
    merges = [("▁", "▁"), ("▁", "a"), ("▁", "f"), ("▁", "H"), ("▁H", "i")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    wrapped = LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    wrapped.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    return Tokenizer(wrapped)


def write_tiny_model(folder, generation_config=None):
    """A config for `load_format="dummy"`, with more ids than `sentencepiece_tokenizer` has."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    if generation_config is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder
