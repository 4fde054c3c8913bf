"""Model folders that bring their own code, and have a dot in their name as Phi-3.5 has.

Each of their Python files leaves a mark when it runs. Set HF_MODULES_CACHE to a scratch folder
for a process that trusts them, as transformers copies the files there.
"""

import json

import torch
from safetensors.torch import save_file

from tests.support.tiny_models import save_quick_llama

NAME = "Tern-1.5-mini"
VOCAB_SIZE, WIDTH, NUM_LAYERS = 259, 64, 2
BOS, EOS = 256, 257

_CONFIGURATION = """
from transformers import {base}


class TernConfig({base}):
    model_type = {model_type!r}
"""

_TOKENIZATION = '''
from transformers import PreTrainedTokenizer


class TernTokenizer(PreTrainedTokenizer):
    """A token for each character of Latin-1, numbered from the last."""

    def __init__(self, **options):
        self.pieces = [*map(chr, range(255, -1, -1)), "<s>", "</s>", "<unk>"]
        self.ids = {piece: index for index, piece in enumerate(self.pieces)}
        super().__init__(**options)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return dict(self.ids)

    def _tokenize(self, text, **_):
        return list(text)

    def _convert_token_to_id(self, token):
        return self.ids.get(token, self.ids["<unk>"])

    def _convert_id_to_token(self, index):
        return self.pieces[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens)

    def build_inputs_with_special_tokens(self, token_ids, pair=None):
        return [self.ids["<s>"], *token_ids]
'''

_MODELING = '''
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.modeling_outputs import CausalLMOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_tern import TernConfig


def eager(module, query, key, value, mask, scaling, **_):
    scores = query @ key.transpose(2, 3) * scaling
    if module.quirk == "secret_cap":
        scores = scores.tanh()
    return ((scores + mask).softmax(-1) @ value).transpose(1, 2), None


class Gain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("gain", torch.ones(width))

    def forward(self, x):
        return F.silu(x) * self.gain


class TernLayer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.config, self.quirk, self.index, width = config, config.quirk, index, config.hidden_size
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mix, self.cached = nn.Linear(width, width), None
        self.act = Gain(width) if self.quirk == "stored_buffer" else torch.sin

    def forward(self, x, mask):
        heads = self.qkv(self.norm(x)).unflatten(2, (3, self.config.num_attention_heads, -1))
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager)
        if self.quirk == "bypass" or (self.quirk == "one_bypass" and self.index):
            attend, mask = eager, torch.full((x.shape[1],) * 2, -1e9, device=x.device).triu(1)
        attended, _ = attend(self, *heads.permute(2, 0, 3, 1, 4), mask, scaling=0.2)
        x = x + self.out(attended.flatten(2))
        if self.quirk == "token_shift":
            x = x + 0.05 * F.pad(x, (0, 0, 1, -1))
        if self.quirk == "bare_weights":
            return x + F.linear(x, self.mix.weight, self.mix.bias).sin()
        if self.quirk == "cached_weights":
            self.cached = self.norm.weight.exp() if self.cached is None else self.cached
            x = x * self.cached
        if self.quirk == "listed_weights":
            x = x * self.norm.weight.tolist()[0]
        return x + self.act(self.mix(x))


class TernForCausalLM(PreTrainedModel, GenerationMixin):
    """Its first layer has a window, which it states through the mask alone."""

    config_class = TernConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(TernLayer(config, i) for i in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.register_buffer("rates", self.make_rates(), persistent=False)
        self.post_init()

    def make_rates(self):
        return 0.9 ** torch.arange(self.config.hidden_size, dtype=torch.float32)

    def _init_weights(self, module):
        if module is self and self.config.quirk != "forgotten_buffer":
            self.rates.copy_(self.make_rates())

    def forward(self, input_ids, position_ids=None, **_):
        quirk = self.config.quirk
        if position_ids is None or quirk == "counts_positions":
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        angles = position_ids[..., None].float() * self.rates
        if quirk == "far_rope":
            angles = angles / torch.where(position_ids.max() > 200, 2, 1)
        if quirk == "reads_back" and position_ids.min().item() < 0:
            raise ValueError("a negative position")
        x = self.embed_tokens(input_ids)
        if quirk == "listed_positions":
            x = x * x.new_tensor([1 + (at > 40) for at in position_ids[0].tolist()])[:, None]
        if quirk == "counts_late":
            x = x * (1 + torch.arange(x.shape[1], device=x.device) // 200)[:, None]
        if quirk == "long_branch" and x.shape[1] > 100:
            x = x * 2
        if quirk == "long_factor":
            x = x * max(1.0, x.shape[1] / 100)
        if quirk == "past_its_context" and position_ids.min().item() >= 0 and x.shape[1] > 256:
            x = x * 2
        if quirk == "chunks":
            x = torch.cat([chunk + 0 for chunk in x.split(100, dim=1)], dim=1)
        x = x + angles.cos().to(x.dtype)
        for index, layer in enumerate(self.layers):
            create = create_causal_mask if index else create_sliding_window_causal_mask
            mask = create(self.config, x, None, None)
            if quirk == "score_bias" and mask is not None:
                mask += 0.1 * position_ids
            x = layer(x, mask)
        return CausalLMOutput(logits=self.lm_head(x))
'''

_LLAMA_MODELING = """
from transformers import LlamaForCausalLM

from .configuration_tern import TernConfig


class TernForCausalLM(LlamaForCausalLM):
    config_class = TernConfig
"""

_AUTO_MAP = {
    "AutoConfig": "configuration_tern.TernConfig",
    "AutoModelForCausalLM": "modeling_tern.TernForCausalLM",
}
_TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def save_remote_model(parent, quirk=None):
    """Its config, model and tokenizer are all its own. `_MODELING` shows what a `quirk` does."""
    folder = parent / NAME
    folder.mkdir(parents=True)
    _save_code(folder, "PreTrainedConfig", "tern", _MODELING)
    config = {
        "model_type": "tern",
        "auto_map": _AUTO_MAP,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": WIDTH,
        "num_hidden_layers": NUM_LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "sliding_window": 12,
        "eos_token_id": EOS,
        "quirk": quirk,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(quirk), folder / "model.safetensors")
    return folder


def save_zoo_model_with_code(parent):
    """A Llama that names code of its own all the same, as Phi-3.5 does."""
    folder = save_quick_llama(parent / NAME)
    _save_code(folder, "LlamaConfig", "llama", _LLAMA_MODELING)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": _AUTO_MAP}))
    return folder


def encode(text):
    """What the models' tokenizer must give."""
    return [BOS, *(255 - ord(character) for character in text)]


def files_that_ran(folder):
    return sorted(path.stem for path in folder.glob("*.ran"))


def _save_code(folder, base, model_type, modeling):
    files = {
        "configuration_tern": _CONFIGURATION.format(base=base, model_type=model_type),
        "tokenization_tern": _TOKENIZATION,
        "modeling_tern": modeling,
    }
    for name, code in files.items():
        mark = f"open({str(folder / f'{name}.ran')!r}, 'w').close()\n"
        (folder / f"{name}.py").write_text(mark + code)
    tokenizer = {
        "auto_map": {"AutoTokenizer": ["tokenization_tern.TernTokenizer", None]},
        "tokenizer_class": "TernTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))


def _weights(quirk):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape, scale):
        return scale * torch.randn(shape, generator=generator)

    weights = {
        "embed_tokens.weight": noise(VOCAB_SIZE, WIDTH, scale=1),
        "lm_head.weight": noise(VOCAB_SIZE, WIDTH, scale=WIDTH**-0.5),
    }
    for index in range(NUM_LAYERS):
        weights[f"layers.{index}.norm.weight"] = 1 + noise(WIDTH, scale=0.25)
        weights[f"layers.{index}.norm.bias"] = noise(WIDTH, scale=0.25)
        if quirk == "stored_buffer":
            weights[f"layers.{index}.act.gain"] = 1 + noise(WIDTH, scale=0.25)
        for name, num_rows in {"qkv": 3 * WIDTH, "out": WIDTH, "mix": WIDTH}.items():
            weights[f"layers.{index}.{name}.weight"] = noise(num_rows, WIDTH, scale=0.16)
            weights[f"layers.{index}.{name}.bias"] = noise(num_rows, scale=0.25)
    return weights
