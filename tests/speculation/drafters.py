"""Tiny drafters, saved as the published ones are, and what transformers' layers make of them."""

import json
import re
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ferrule.backend.sampling import gumbel_noise
from ferrule.scheduling.speculation.drafter import Drafter
from ferrule.worker.drafting import SideGraphs
from ferrule.worker.sampling_rows import noise_keys
from tests.support.tiny_models import TINY, save_tiny

WIDTH, VOCAB_SIZE = TINY["hidden_size"], TINY["vocab_size"]
QWENS_NAMES = {
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.layers.0.": "",
    "mtp.norm.": "shared_head.norm.",
}


def _random(shapes):
    generator = torch.Generator().manual_seed(1)
    noises = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        f"{name}.weight": 1 + 0.25 * x if x.ndim == 1 else 1.25 * x / x.shape[1] ** 0.5
        for name, x in noises.items()
    }


def save_with_mtp(folder, name, **fields):
    if is_qwen := name.startswith("qwen"):  # transformers takes the last layer for a pattern
        fields |= {"num_hidden_layers": 2, "full_attention_interval": 2, "mlp_only_layers": []}
    return add_mtp(save_tiny(folder, name, **fields), is_qwen=is_qwen)


def add_mtp(folder, *, is_qwen):
    """Its block has the tensors of the model's last attention layer, upside down."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    last = max(int(m[1]) for x in tensors if (m := re.search(r"layers\.(\d+)\.self_attn", x)))
    scope = "mtp." if is_qwen else f"model.layers.{last + 1}."
    for tensor_name, x in list(tensors.items()):
        if f"layers.{last}." in tensor_name:
            rest = tensor_name.partition(f"layers.{last}.")[2]
            tensors[scope + "layers.0." * is_qwen + rest] = x.flip(0)
    norms = ("enorm", "hnorm", "shared_head.norm")
    if is_qwen:
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    own = _random(
        dict.fromkeys(norms, WIDTH) | {"fc" if is_qwen else "eh_proj": (WIDTH, 2 * WIDTH)}
    )
    tensors |= {scope + part: x - (is_qwen and x.ndim == 1) * 1.0 for part, x in own.items()}
    if not is_qwen:
        tensors[f"{scope}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{scope}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, path, metadata={"format": "pt"})
    return folder


def save_eagle3(folder, *, draft_vocab_size=200, has_embedding=False, **fields):
    """In the original's format."""
    shapes = {"fc": (WIDTH, 3 * WIDTH), "norm": WIDTH, "lm_head": (draft_vocab_size, WIDTH)}
    layer = dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), WIDTH)
    layer |= {
        f"self_attn.{x}_proj": (n, 2 * WIDTH) for x, n in (("q", WIDTH), ("k", 32), ("v", 32))
    }
    layer |= {"self_attn.o_proj": (WIDTH, WIDTH), "mlp.down_proj": (WIDTH, 96)}
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (96, WIDTH))
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    tensors = _random(shapes | ({"embed_tokens": (VOCAB_SIZE, WIDTH)} if has_embedding else {}))
    token_ids = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    token_ids = token_ids[:draft_vocab_size].sort().values
    tensors["d2t"] = token_ids - torch.arange(draft_vocab_size)
    tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), token_ids)
    config = TINY | {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 1}
    config |= {"intermediate_size": 96, "draft_vocab_size": draft_vocab_size, "rope_theta": 500.0}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | fields))
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder


def load_target(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


class MTPReference:
    """transformers' own. It reads DeepSeek's names, so Qwen's tensors are given those."""

    def __init__(self, folder):
        from transformers.modeling_layers import MtpModel

        target = self._target = load_target(folder)
        config, scope = target.config, f"layers.{target.config.num_hidden_layers}."
        config.num_mtp_layers = 1
        config.mtp_layer_types, config.mtp_mlp_layer_types = ["full_attention"], ["sparse"]
        target._keys_to_ignore_on_load_unexpected = [re.escape(scope)]
        if config.model_type.startswith("qwen"):
            tensors = load_file(folder / "model.safetensors")
            renamed = {
                f"model.{scope}{theirs}{name.removeprefix(ours)}": x
                for ours, theirs in QWENS_NAMES.items()
                for name, x in tensors.items()
                if name.startswith(ours)
            }
            (own := folder / "renamed").mkdir(exist_ok=True)
            save_file(renamed, own / "model.safetensors", metadata={"format": "pt"})
            config.name_or_path = str(own)
        self._mtp, self.head = MtpModel.from_pretrained(target), target.lm_head.weight.detach()

    def read(self, token_ids):
        return self._target.model(token_ids).last_hidden_state

    def forward(self, token_ids, hidden):
        positions = torch.arange(token_ids.shape[1])[None]
        mtp, rotary = self._mtp, self._target.model.rotary_emb
        rows = mtp.embed_tokens(token_ids)
        (mask,) = mtp.create_masks_for_mtp_layer(0, rows, None, positions).values()
        axes = positions.expand(3, 1, -1) if hasattr(rotary, "mrope_section") else positions
        hidden = mtp.layers[0](rows, hidden, rotary(rows, axes), mask, positions, None)
        return hidden, self.head @ hidden[0, -1]


class Eagle3Reference:
    """The paper's wiring, around transformers' attention and MLP."""

    def __init__(self, folder, target_folder, depths):
        from transformers import LlamaConfig
        from transformers.models.llama import modeling_llama as llama

        self._target, self._depths = load_target(target_folder), depths
        self._tensors = tensors = torch.load(folder / "pytorch_model.bin")
        self.head = tensors["lm_head.weight"]
        self._config = config = LlamaConfig.from_pretrained(folder, attn_implementation="sdpa")
        self._layer, self._rotary = (
            llama.LlamaDecoderLayer(config, 0),
            llama.LlamaRotaryEmbedding(config),
        )
        for name, parameter in self._layer.named_parameters():
            parameter.data = tensors[f"midlayer.{name}"]

    def read(self, token_ids):
        states = self._target(token_ids, output_hidden_states=True).hidden_states
        return (
            torch.cat([states[depth] for depth in self._depths], -1) @ self._tensors["fc.weight"].T
        )

    def forward(self, token_ids, hidden):
        layer, tensors = self._layer, self._tensors
        table = tensors.get("embed_tokens.weight", self._target.get_input_embeddings().weight)
        normed = self._norm("midlayer.hidden_norm", hidden)
        both = torch.cat((layer.input_layernorm(table[token_ids]), normed), -1)
        angles = self._rotary(hidden, torch.arange(token_ids.shape[1])[None])
        hidden = hidden + layer.self_attn(both, angles, None)[0]
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        own = self.head @ self._norm("norm", hidden[0, -1])
        return hidden, torch.full((VOCAB_SIZE,), -torch.inf).masked_scatter(tensors["t2d"], own)

    def _norm(self, name, x):
        return torch.rms_norm(
            x, [WIDTH], self._tensors[f"{name}.weight"], self._config.rms_norm_eps
        )


class Draft(NamedTuple):
    context: list[int]
    seed: int
    temperature: float
    guesses: list[int]
    logits: list[torch.Tensor]
    """Of each guess, if the programs are eager."""


def record_drafts(monkeypatch, *, with_logits=True):
    """Returns the list that gets them."""
    drafts, logits, launch, run = [], [], Drafter.launch, SideGraphs.run

    def noting_run(*args):
        if (result := run(*args)) is not None:
            logits.append(result.float().clone())
        return result

    def noting_launch(self, batch, blocks, rows):
        logits.clear()
        collect, lengths = launch(self, batch, blocks, rows), [len(batch.loans[x]) for x in rows]
        own = [iter(each) for each in logits]
        by_row = [[next(each) for each in own[:length]] for length in lengths]
        sequences = [copy(batch.sequences[row]) for row in rows]
        noted = list(zip(rows, sequences, by_row, lengths, batch.generations[rows], strict=True))

        def noting_collect():
            collect()
            for row, sequence, row_logits, length, generation in noted:
                if batch.generations[row] == generation:
                    guesses = batch.token_ids[row, batch.num_tokens[row] :][:length].tolist()
                    how = sequence.seed, sequence.request.settings.temperature
                    drafts.append(Draft(batch.tokens(row).tolist(), *how, guesses, row_logits))

        return noting_collect

    monkeypatch.setattr(Drafter, "launch", noting_launch)
    if with_logits:
        monkeypatch.setattr(SideGraphs, "run", noting_run)
    return drafts


def sampled(draft, index, logits):
    """By the sampling rule, with the noise of the position that the guess is for."""
    if not draft.temperature:
        return int(logits.argmax())
    keys = noise_keys(np.array([draft.seed], np.uint64), np.array([len(draft.context) + index]))
    return int(
        (logits / draft.temperature + gumbel_noise(*torch.from_numpy(keys), len(logits))).argmax()
    )


@torch.no_grad()
def assert_drafted_as(reference, drafts):
    """The reference has no cache: for each guess it runs over the whole text again."""
    for draft in drafts:
        token_ids = torch.tensor([draft.context])
        hidden, token_ids = reference.read(token_ids[:, :-1]), token_ids[:, 1:]
        for index, guess in enumerate(draft.guesses):
            new, logits = reference.forward(token_ids, hidden)
            assert guess == sampled(draft, index, logits)
            if draft.logits:
                torch.testing.assert_close(draft.logits[index], logits, atol=3e-4, rtol=0)
            hidden = torch.cat((hidden, new[:, -1:]), 1)
            token_ids = torch.cat((token_ids, torch.tensor([[guess]])), 1)
