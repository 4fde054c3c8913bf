"""A tokenizer, adapters and a schema for a model of random weights."""

import itertools
import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<end>"
NUM_ADAPTERS, RANK = 8, 16
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
FIELDS = {
    "name": {"type": "string", "maxLength": 30},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "code": {"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"},
    "active": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 200},
}
RECORD = {"properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMA = {"type": "array", "items": {"type": "object"} | RECORD, "minItems": 50}  # never ends early


def write_tokenizer(folder, vocab_size):
    """Byte-level like Llama 3's, with a piece for every id. A word is tokenised whole."""
    words = ("Ġ" + "".join(word) for word in itertools.product(string.ascii_lowercase, repeat=4))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = [*itertools.islice(words, vocab_size - len(alphabet) - 1), *alphabet, END]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )


def write_adapters(folder):
    """For the model in `folder`: changes to every plain projection of every layer."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    sizes = {
        name: module.weight.shape
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in PROJECTIONS
    }
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": PROJECTIONS}
    paths = [folder / f"adapter-{index}" for index in range(NUM_ADAPTERS)]
    for path in paths:
        tensors = {}
        for name, (height, depth) in sizes.items():
            prefix = f"base_model.model.{name}"
            tensors[f"{prefix}.lora_A.weight"] = (torch.randn(RANK, depth) / depth**0.5).bfloat16()
            tensors[f"{prefix}.lora_B.weight"] = (torch.randn(height, RANK) / 50).bfloat16()
        path.mkdir(exist_ok=True)
        save_file(tensors, path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text(json.dumps(settings))
    return paths
