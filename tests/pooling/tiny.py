"""Tiny random pooling models that transformers builds, and what it makes of some texts."""

import functools
import json

import numpy as np
import torch

from ferrule import LLM, PoolingParams
from tests.support.tiny_models import randomize

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Hello world",
    "",
    "Der Fuchs springt über den Hund, und läuft weiter.",
    "東京は首都です 🚀",
    " odd <pad> </s>\n",
    "مرحبا",
    "Привет, мир",
]
RAW = PoolingParams(use_activation=False)
SPECIAL = ["<s>", "<pad>", "</s>", "yes", "no"]
SIZES = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
FIELDS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "camembert": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 96},
    "mpnet": {},
    "modernbert": {
        "local_attention": 8,
        "num_hidden_layers": 4,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "qwen3": _GROUPED,
    "llama": _GROUPED,
    "gpt2": {},
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3_text": _GROUPED
    | _MIXED
    | {"use_bidirectional_attention": True, "query_pre_attn_scalar": 32},
}


@functools.cache
def tokenizer():
    """A token for each byte, with BERT's marks and types around them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    native = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    native.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    native.decoder = decoders.ByteLevel()
    native.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    marks = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=native, **marks)


def save(folder, model_type, head="", **fields):
    """The model, which is now in `folder`. `head` is such as "ForSequenceClassification"."""
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SIZES | FIELDS[model_type] | fields)
    kind = getattr(transformers, f"AutoModel{head}")
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        randomize(model)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


def write_modules(folder, *modules, **general):
    """sentence-transformers' files. Each module is its class, and its config."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (folder / f"{index}_{kind}").mkdir(exist_ok=True)
            (folder / f"{index}_{kind}/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(general))


@torch.no_grad()
def forward(model, *texts, **options):
    """transformers' first output for one text or one pair, alone and unpadded."""
    with_types = model.config.model_type == "bert"
    inputs = tokenizer()(
        *([x] for x in texts), return_tensors="pt", return_token_type_ids=with_types, **options
    )
    return model(**inputs)[0][0].numpy()


def start(folder, device="cpu", **options):
    return LLM(
        folder, **{"dtype": "float32", "use_tqdm_on_load": False, "device": device} | options
    )


def rows(outputs):
    return np.stack([each.outputs.array for each in outputs])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
