"""Tiny random models that see images, in the published layouts, and pictures to show them."""

import base64
import copy
import io
import json
import re

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.support.tiny_models import TINY, TINY_HYBRIDS, TINY_MODELS, longrope, randomize

PHI_TOWER = "model.vision_embed_tokens.img_processor.vision_model."
SMALL_CLIP = {
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "image_size": 56,
}
_PHI_TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
_IDEFICS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_DECODER = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": TINY["hidden_size"],
}
_TEXT = TINY | {"vocab_size": 320, "num_key_value_heads": 2, "max_position_embeddings": 512}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_QWEN3 = _TEXT | {"num_hidden_layers": 3, "head_dim": 32, "rope_parameters": _MROPE}
_PARTIAL = {"rope_parameters": _MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}
QWENS = {
    "qwen3_5": _TEXT | TINY_HYBRIDS["qwen3_5"][1] | _PARTIAL,
    "qwen3_5_moe": _TEXT | TINY_HYBRIDS["qwen3_5_moe"][1] | _PARTIAL,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"mlp_only_layers": [1], "tie_word_embeddings": False},
}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
MISTRALS = {
    "mistral": _TEXT | {"sliding_window": None, "rms_norm_eps": 0.05},
    "ministral3": _TEXT
    | {"head_dim": 32, "rope_parameters": _YARN | {"rope_theta": 1e3, "llama_4_scaling_beta": 0.3}},
}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}


def picture(width, height, seed=0):
    """Patches of colour with noise on them, so that both a wrong place and a wrong filter show."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(200, size=(5, 5, 3), dtype=np.uint8))
    noise = random.integers(56, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(patches.resize((width, height), Image.Resampling.NEAREST) + noise)


def file_bytes(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(file_bytes(image)).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def ask(*parts):
    """A conversation of one message. A string is text, and a PIL image goes as a data: URL."""

    def part(given):
        if isinstance(given, Image.Image):
            return image_part(data_url(given))
        return {"type": "text", "text": given} if isinstance(given, str) else given

    return [{"role": "user", "content": list(map(part, parts))}]


def save_idefics3(folder):
    """Its tiles have 32 pixels a side and give 4 rows. Both tokenizer and template add BOS."""
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    marks += [f"<row_{y}_col_{x}>" for y in range(1, 7) for x in range(1, 7)]
    tokenizer = _save_tokenizer(folder, marks, None)
    config = Idefics3Config(
        text_config={"model_type": "llama", **_DECODER, "max_position_embeddings": 1024},
        vision_config={**SMALL_CLIP, "hidden_size": 32, "image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    _randomize(Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    _save_json(folder / "chat_template.json", chat_template=_IDEFICS_TEMPLATE)
    _save_json(folder / "processor_config.json", image_seq_len=4)
    _save_json(
        folder / "preprocessor_config.json",
        size={"longest_edge": 96},
        max_image_size={"longest_edge": 32},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.2, 0.25],
    )
    return folder


def save_phi3v(folder, *, vision_config=SMALL_CLIP, **fields):
    """With `vision_config=None`, its tower has the published depth and tiles, and is only narrower.

    Otherwise its tiles have 56 pixels a side and give 4 rows. The rope switch is at 96 tokens.
    """
    _save_tokenizer(folder, ["<|image|>", "<|user|>", "<|assistant|>", "<|end|>"], _PHI_TEMPLATE)
    config = {
        **_DECODER,
        "architectures": ["Phi3VForCausalLM"],
        "model_type": "phi3_v",
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 96,
        "rope_scaling": longrope("su"),
        "sliding_window": 1024,
        "embd_layer": {
            "embedding_cls": "image",
            "hd_transform_order": "sub_glb",
            "projection_cls": "mlp",
            "use_hd_transform": True,
            "with_learnable_separator": True,
        },
        "img_processor": {
            "image_dim_out": 32,
            "model_name": "openai/clip-vit-large-patch14-336",
            "name": "clip_vision_model",
            "num_img_tokens": 4 if vision_config else 144,
        },
        **({"vision_config": vision_config} if vision_config else {}),
        **fields,
    }
    _save_json(folder / "config.json", **config)
    _save_json(folder / "preprocessor_config.json", num_crops=4)
    parts = _randomize(phi3v_parts(config))
    tensors = {published_name(name): tensor for name, tensor in parts.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_native(folder, name, text_changes=(), **options):
    """One of `QWENS`, or Mistral 3 around one of `MISTRALS`. A token is 8 pixels a side."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    if name in QWENS:
        marks, placeholder = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"], QWEN_IMAGE
        taps = {"deepstack_visual_indexes": [0, 1]} if "vl" in name else {}
        parts = {
            "text_config": QWENS[name] | dict(text_changes),
            "vision_config": _QWEN_TOWER | taps,
        }
        config = AutoConfig.for_model(name, **copy.deepcopy(parts), image_token_id=260)
        processor = {"size": {"shortest_edge": 256, "longest_edge": 4096}, "merge_size": 2}
    else:
        marks, placeholder = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]"
        config = AutoConfig.for_model(
            "mistral3",
            text_config={"model_type": name, **copy.deepcopy(MISTRALS[name] | dict(text_changes))},
            vision_config={"model_type": "pixtral", **SMALL_CLIP, "hidden_size": 48}
            | {"patch_size": 4, "hidden_act": "silu"},
            image_token_index=260,
            multimodal_projector_bias=name == "mistral",
            tie_word_embeddings=name != "mistral",
        )
        processor = {"size": {"longest_edge": 56}}
    template = _IDEFICS_TEMPLATE.replace("<image>", placeholder)
    _save_tokenizer(folder, marks, template)
    randomize(model := AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, **options)
    _save_json(folder / "preprocessor_config.json", patch_size=4, **processor, **_COLOURS)
    return folder


def save_gemma3(folder, **options):
    """An image is 36 tokens, which is more than a window."""
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    marks = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
    tokenizer = _save_tokenizer(folder, marks, _IDEFICS_TEMPLATE.replace("<image>", marks[1]))
    tokenizer.add_tokens(["\n\n", "\n\n\n"])
    tokenizer.save_pretrained(folder)
    config = Gemma3Config(
        text_config=copy.deepcopy(_TEXT | TINY_MODELS["gemma3"][1]),
        vision_config={**SMALL_CLIP, "hidden_size": 32, "image_size": 48, "patch_size": 4},
        mm_tokens_per_image=36,
        image_token_index=260,
    )
    randomize(model := Gemma3ForConditionalGeneration(config))
    model.save_pretrained(folder, **options)
    _save_json(folder / "preprocessor_config.json", size={"height": 48, "width": 48}, **_COLOURS)
    return folder


def save_gemma4(folder, name):
    """An image is up to 70 tokens. The towers differ as those of the small and large models do."""
    from transformers import Gemma4Config, Gemma4ForConditionalGeneration

    marks, is_small = ["<|image|>", "<|image>", "<image|>"], name == "gemma4"
    _save_tokenizer(folder, marks, _IDEFICS_TEMPLATE.replace("<image>", marks[0]))
    own = {"vocab_size_per_layer_input": 320, "pad_token_id": 7}
    own |= {} if is_small else {"use_bidirectional_attention": "vision"}
    tower = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 24}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 256}
    tower |= {"use_clipped_linears": is_small, "standardize": not is_small, "patch_size": 2}
    text = copy.deepcopy(_TEXT | TINY_MODELS[name][1] | own)
    config = Gemma4Config(text_config=text, vision_config=tower, image_token_id=260)
    randomize(model := Gemma4ForConditionalGeneration(config))
    bounds = {"input_min": -1.5, "input_max": 2.0, "output_min": -2.5, "output_max": 1.0}
    for key, buffer in model.model.vision_tower.named_buffers():
        if key.startswith("std_"):
            buffer.copy_(torch.linspace(-2, 3, len(buffer)))
        elif bound := bounds.get(key.rpartition(".")[2]):
            buffer.fill_(bound)
    model.model.vision_tower.patch_embedder.position_embedding_table.data *= 8
    model.save_pretrained(folder)
    _save_json(folder / "preprocessor_config.json", patch_size=2, max_soft_tokens=70)
    return folder


def save_gemma4_unified(folder, **saving):
    from transformers import Gemma4UnifiedConfig, Gemma4UnifiedForConditionalGeneration

    marks = ["<|image|>", "<|image>", "<image|>"]
    _save_tokenizer(folder, marks, _IDEFICS_TEMPLATE.replace("<image>", marks[0]))
    text = copy.deepcopy(_TEXT | TINY_MODELS["gemma4_moe"][1])
    text = {k: v for k, v in text.items() if not re.search("moe|experts|per_layer", k)}
    tower = {"patch_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80}
    config = Gemma4UnifiedConfig(text_config=text, vision_config=tower, image_token_id=260)
    randomize(model := Gemma4UnifiedForConditionalGeneration(config))
    model.save_pretrained(folder, **saving)
    _save_json(folder / "preprocessor_config.json", patch_size=2, max_soft_tokens=70)
    return folder


def phi3v_parts(config):
    """transformers' Phi-3 and CLIP, and what joins them."""
    from transformers import CLIPVisionConfig, CLIPVisionModel, Phi3Config, Phi3ForCausalLM

    own = ("architectures", "model_type", "embd_layer", "img_processor", "vision_config")
    text = {key: value for key, value in config.items() if key not in own}
    text["rope_parameters"] = text.pop("rope_scaling") | {"type": "longrope", "rope_theta": 1e4}
    width, hidden_size = config["img_processor"]["image_dim_out"], config["hidden_size"]
    large = {"num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    tower = large | {"image_size": 336} | config.get("vision_config", {})

    parts = torch.nn.Module()
    parts.decoder = Phi3ForCausalLM(Phi3Config(**text))
    parts.tower = CLIPVisionModel(CLIPVisionConfig(hidden_size=width, patch_size=14, **tower))
    parts.img_projection = torch.nn.Sequential(
        torch.nn.Linear(4 * width, hidden_size),
        torch.nn.GELU(),
        torch.nn.Linear(hidden_size, hidden_size),
    )
    parts.glb_GN = torch.nn.Parameter(torch.empty(1, 1, 4 * width))
    parts.sub_GN = torch.nn.Parameter(torch.empty(1, 1, 1, 4 * width))
    return parts.eval()


def published_name(name):
    part, _, rest = name.partition(".")
    if part == "tower":
        return PHI_TOWER + rest.removeprefix("vision_model.")
    return rest if part == "decoder" else f"model.vision_embed_tokens.{name}"


def _randomize(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1 or name.endswith("_GN"):
            parameter.data.copy_(0.25 * noise + name.endswith("weight"))
        else:
            parameter.data.copy_(1.25 * noise / parameter[0].numel() ** 0.5)
    return model


def _save_tokenizer(folder, marks, template):
    from transformers import LlamaTokenizer

    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[], add_bos_token=True)
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def _save_json(path, **fields):
    path.write_text(json.dumps(fields))
