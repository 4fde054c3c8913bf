"""Quantised checkpoints, written from each layout's description. tests/makers has real writers.

A writer takes a module's name and its weight. It gives the tensors to store in its place, by the
last part of their names, and the dense weight that those stand for.
"""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


class Format(NamedTuple):
    config: dict
    write: Callable
    loads_as: str


def words(codes, bits, order=None):
    """Packs the last axis into int32, the first of each word in its lowest bits."""
    count = 32 // bits
    runs = F.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (runs[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def peaks(weight, rows, columns):
    """Of each block, and the same for each weight."""
    sizes = weight.abs()[None]
    each = F.max_pool2d(sizes, (rows, columns), ceil_mode=True)[0]
    spread = each.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return each, spread[: len(weight), : weight.shape[1]]


def integers(weight, bits, groups, *, symmetric, dtype=torch.float16):
    """Unsigned codes, with [rows, groups] scales and zeros."""
    top, index = 2**bits - 1, groups.expand_as(weight)
    start = torch.zeros(len(weight), int(groups.max()) + 1)
    low, high = (start.scatter_reduce(1, index, weight, how) for how in ("amin", "amax"))
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros[0, 0] = zeros[0, 0] if symmetric else 0  # which GPTQ's first layout stores as -1
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def column_groups(name, width, size, *, shuffled):
    """Matrices with one input have one order, but for the last layer's values."""
    groups = torch.arange(width) // (width if size == -1 else size)
    seed = len(re.sub(r"[qkv]_proj|gate_proj|up_proj", "", name)) + ("1.self_attn.v" in name)
    order = torch.randperm(width, generator=torch.Generator().manual_seed(seed))
    return groups[order] if shuffled else groups


def gptq(config, name, weight):
    for pattern, override in config.get("dynamic", {}).items():
        if re.match(pattern[2:], name):
            return (
                None
                if pattern[0] == "-"
                else gptq(config | override | {"dynamic": {}}, name, weight)
            )
    bits = config["bits"]
    groups = column_groups(name, weight.shape[1], config["group_size"], shuffled=config["desc_act"])
    codes, scales, zeros, meant = integers(weight, bits, groups, symmetric=config["sym"])
    ones = words(torch.ones(32 // bits), bits) * (config.get("checkpoint_format") != "gptq_v2")
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones}
    return parts | {"scales": scales.T, "g_idx": groups.int()}, meant


def awq(config, name, weight):
    groups, order = torch.arange(weight.shape[1]) // config["group_size"], [0, 2, 4, 6, 1, 3, 5, 7]
    codes, scales, zeros, meant = integers(weight, 4, groups, symmetric=False)
    parts = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    return parts | {"scales": scales.T}, meant


def compressed_integers(config, name, weight):
    (group,) = config["config_groups"].values()
    given = group["weights"]
    bits, is_shuffled = given["num_bits"], given.get("actorder") == "group"
    groups = column_groups(name, weight.shape[1], given.get("group_size", -1), shuffled=is_shuffled)
    codes, scales, zeros, meant = integers(
        weight, bits, groups, symmetric=given["symmetric"], dtype=torch.bfloat16
    )
    if group["input_activations"]:
        parts = {"weight": (codes - 128).to(torch.int8), "input_scale": torch.ones(1)}
    else:
        parts = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
    parts |= {} if given["symmetric"] else {"weight_zero_point": words(zeros.T, bits).T}
    parts |= {"weight_g_idx": groups.int()} if is_shuffled else {}
    return parts | {"weight_scale": scales}, meant


def float8(block, scale_name, config, name, weight):
    each, spread = peaks(
        weight, *(size or whole for size, whole in zip(block, weight.shape, strict=True))
    )
    values = (weight / (spread / 448)).to(FP8)
    return {"weight": values, scale_name: each / 448}, values.float() * (spread / 448)


def nibbles(weight, scales):
    spread = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = ((weight / spread)[..., None] - E2M1).abs().argmin(-1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), E2M1[codes] * spread


def nvfp4(config, name, weight):
    factor = weight.abs().max() / (6 * 448)
    is_modelopt = config["quant_method"] == "modelopt"
    factor = factor if is_modelopt else 2 ** factor.log2().ceil()  # so that its inverse is exact
    scales = (peaks(weight, 1, 16)[0] / 6 / factor).to(FP8)
    codes, meant = nibbles(weight, scales.float() * factor)
    if is_modelopt:
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}, meant
    parts = {"weight_packed": codes, "weight_scale": scales, "input_global_scale": torch.ones(1)}
    return parts | {"weight_global_scale": 1 / factor[None]}, meant


def mxfp4(config, name, weight):
    exponents = (peaks(weight, 1, 32)[0] / 6).log2().ceil()
    codes, meant = nibbles(weight, 2**exponents)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).byte()}, meant


def compressed(kind, bits, strategy, inputs=None, **fields):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | fields
    inputs = inputs and {"type": inputs, "num_bits": 8}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    groups = {"group_0": group}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


def _gptq(loads_as, **fields):
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    return Format(config | fields, gptq, loads_as)


def _integers(loads_as, *args, **fields):
    return Format(compressed("int", *args, **fields), compressed_integers, loads_as)


def _float8(config, block, scale_name="weight_scale"):
    return Format(config, partial(float8, block, scale_name), "fp8_g128")


FORMATS = {
    "gptq": _gptq("int4_g128"),
    "gptq-asymmetric": _gptq("int4_g32", sym=False, group_size=64),
    "gptq-v2-8-bits": _gptq("int8_g128", bits=8, sym=False, checkpoint_format="gptq_v2"),
    "gptq-v2-symmetric": _gptq("int4_g128", checkpoint_format="gptq_v2"),
    "gptq-by-row": _gptq("int4_g128", group_size=-1),
    "gptq-desc-act": _gptq("int4_g32", desc_act=True, group_size=32, sym=False),
    "gptq-dynamic": _gptq(
        "dense int4_g128 int8_g32",
        dynamic={r"-:.*\.0\..*k_proj": {}, r"+:.*up_proj": {"bits": 8, "group_size": 32}},
    ),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 128}, awq, "int4_g128"),
    "w4a16": _integers("int4_g128", 4, "group", group_size=128),
    "w4a16-ordered": _integers(
        "int4_g32", 4, "group", group_size=32, symmetric=False, actorder="group"
    ),
    "w8a16": _integers("int8_g128", 8, "channel", symmetric=False),
    "w8a8": _integers("int8_g128", 8, "channel", "int"),
    "fp8-by-tensor": _float8({"quant_method": "fp8"}, (None, None)),
    "fp8-by-block": _float8(
        {"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128), "weight_scale_inv"
    ),
    "compressed-fp8-by-row": _float8(compressed("float", 8, "channel"), (1, None)),
    "compressed-fp8-by-block": _float8(
        compressed("float", 8, "block", "float", block_structure=[48, 128]), (48, 128)
    ),
    "modelopt-fp8": _float8({"quant_method": "modelopt", "quant_algo": "FP8"}, (None, None)),
    "modelopt-nvfp4": Format({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4, "fp4_g16"),
    "nvfp4": Format(compressed("float", 4, "tensor_group", group_size=16), nvfp4, "fp4_g16"),
    "mxfp4": Format(compressed("float", 4, "group", group_size=32), mxfp4, "mxfp4"),
}


def save_quantized(dense, folder, format, *, head=False):
    """Returns the folders of the checkpoint, and of the dense one that it stands for."""
    stored, meant = {}, {}
    for key, tensor in load_file(dense / "model.safetensors").items():
        name = key.removesuffix(".weight")
        is_wanted = tensor.ndim == 2 and ".layers." in name and not name.endswith(".gate")
        is_wanted |= head and name in ("lm_head", "embed_out")
        if is_wanted and (made := format.write(format.config, name, tensor.float())):
            stored |= {f"{name}.{part}": x.contiguous() for part, x in made[0].items()}
            meant[key] = made[1].contiguous()
        else:
            stored[key] = meant[key] = tensor
    config = json.loads((dense / "config.json").read_text())
    for path, tensors, fields in (
        (folder / "stored", stored, {"quantization_config": format.config}),
        (folder / "meant", meant, {}),
    ):
        shutil.copytree(dense, path)
        save_file(tensors, path / "model.safetensors")
        (path / "config.json").write_text(json.dumps(config | fields))
    return folder / "stored", folder / "meant"
