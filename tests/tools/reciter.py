"""A model whose next token depends only on the last, so it recites the script that a prompt cues.

Off script, all tokens are equally likely. Some markers are special tokens, as in real models.
"""

import json
from itertools import pairwise

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
SCRIPTS = [
    [
        *("<|hermes|>", "<think>", "They want", " a sum.", "</think>", "\n\nWait.", "<|noise|>"),
        *("\n<tool", '_call>\n{"name": "a', 'dd", "arguments": {"a"', ': 1, "b": 2', "5}}\n"),
        *("</tool_call>", '\n<tool_call>{"name": "now", "arguments": {}}</tool_call>', END),
    ],
    ["<|llama3_json|>", "<|python_tag|>", '{"name": "now", "para', 'meters": {}}', END],
    ["<|mistral|>", "[TOOL_CALLS]", "now", "[ARGS]", "{}", END],
    [
        "<|strict|>",
        "Sure.",
        ' <tool_call>\n{"name": "add", ',
        '"arguments": {"a":',
        ' "one"}}',
        END,
    ],
    ["<|plain|>", "Just", " text", END],
]
# The generation prompt is the last message, and the rest is for the tests of rendering.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.reasoning_content }}"
    "{% for call in m.tool_calls %}"
    "({{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }})"
    "{% endfor %}{{ m.tool_call_id }}{{ m.content }}{% endfor %}"
)


def save_reciter(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    for piece in (piece for script in SCRIPTS for piece in script):
        tokenizer.add_tokens([AddedToken(piece, special=piece[0] in "<[", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    size, inner = 320, 64
    head = torch.zeros(size, size)
    for script in SCRIPTS:
        for last, following in pairwise(map(tokenizer.token_to_id, script)):
            head[following, last] = 4
    shapes = {f"self_attn.{name}": (size, size) for name in "qkvo"}
    shapes |= {"mlp.gate": (inner, size), "mlp.up": (inner, size), "mlp.down": (size, inner)}
    weights = {f"model.layers.0.{name}_proj": torch.zeros(shape) for name, shape in shapes.items()}
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        weights[f"model.{name}"] = torch.ones(size)
    weights |= {"model.embed_tokens": torch.eye(size), "lm_head": head}
    save_file({f"{name}.weight": x for name, x in weights.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": size,
        "hidden_size": size,
        "intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": 5,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
