"""A tiny model that plays an agent's part. Its next token depends only on the last one.

The end of the prompt is one token, which cues a script: by the last words of the user, or by the
role of the last turn. Off script, all tokens are equally likely.
"""

import json
from itertools import pairwise

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
THOUGHT, ANSWER, SUM = "They want a sum.", "The sum is 42.", {"a": 17, "b": 25}
PATCH = '*** Begin\n+say "hi"\n*** End'
COMMAND = "echo $((6 * 7))"


def _call(name, arguments):
    """In two pieces that no other script has."""
    text = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    return [text[:-20], text[-20:]]


_AFTER_USER = {
    "": ["<think>They", " want a", " sum.</think>", "Let me", " add.\n", *_call("add", SUM)],
    "Just talk.": ["Hello", " there", ", <b>", "friend</b>."],
    "Call twice.": [*_call("add", {"a": 1, "b": 2}), "".join(["\n", *_call("now", {})])],
    "Patch it.": _call("patch", {"input": PATCH}),
    "Look it up.": _call("crm__find", {"name": "Ada"}),
    "Search for tools.": _call("tool_search", {"query": "crm"}),
    "Run it.": ["<think>A shell", " can do it.</think>", *_call("exec_command", {"cmd": COMMAND})],
}
SCRIPTS = [
    *([f"{words}[/user]\n[assistant]\n", *pieces, END] for words, pieces in _AFTER_USER.items()),
    ["[/tool]\n[assistant]\n", "The sum", " is 4", "2.", END],
]
TEMPLATE = """\
{% if tools %}[tools]
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}[/tools]
{% endif %}
{% for m in messages %}
[{{ m.role }}]
{% if m.role != "assistant" %}{{ m.content }}[/{{ m.role }}]
{% else %}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content }}{% for call in m.tool_calls %}{{ "\\n" if m.content or not loop.first }}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|end|>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}[assistant]
{% endif %}
"""


def save_scripted_model(folder, context=4096):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    for piece in (piece for script in SCRIPTS for piece in script):
        tokenizer.add_tokens([AddedToken(piece, special=piece == END, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    size, small = 320, 32
    head = torch.zeros(size, size)
    for script in SCRIPTS:
        for last, following in pairwise(map(tokenizer.token_to_id, script)):
            assert not head[:, last].any()
            head[following, last] = 4
    inward = [*(f"self_attn.{name}" for name in "qkv"), "mlp.gate", "mlp.up"]
    shapes = dict.fromkeys(inward, (small, size))
    shapes |= dict.fromkeys(("self_attn.o", "mlp.down"), (size, small))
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
        "intermediate_size": small,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": small,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
