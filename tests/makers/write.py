"""Has a format's own library quantise a model, and say what the result stands for.

    python -m tests.makers.write LIBRARY DENSE FOLDER NAME...

For each name it leaves `NAME/stored`, and `NAME/meant` with the library's dequantised weights. If
the library runs the checkpoint here, `NAME/logits.pt` has its logits for `PROMPT`.
"""

import json
import os
import shutil
import sys
import types
from importlib.util import find_spec, module_from_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = torch.randint(1000, (1, 48), generator=torch.Generator().manual_seed(0))
SAMPLES = torch.randint(1000, (8, 128), generator=torch.Generator().manual_seed(1))


def copy_with(dense, folder, tensors, **fields):
    shutil.copytree(dense, folder)
    save_file({k: x.contiguous() for k, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((dense / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))


def save_meant(dense, folder, weights, model=None):
    """A tensor that is not among `weights` is as the checkpoint has it."""
    stored, names = (
        load_file(folder / "stored/model.safetensors"),
        load_file(dense / "model.safetensors"),
    )
    copy_with(dense, folder / "meant", {name: (stored | weights)[name] for name in names})
    if model:
        torch.save(model(input_ids=PROMPT).logits[0].float(), folder / "logits.pt")


def layers_of(tensors):
    return {k.removesuffix(".weight"): x for k, x in tensors.items() if k.endswith("_proj.weight")}


def llmcompressor(dense, folder, name):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import CompressedTensorsConfig

    preset, _, group_size = name.partition("-g")
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = int(group_size) if group_size else scheme.weights.group_size
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    data = {}
    if preset in ("FP8", "NVFP4"):
        rows = {"input_ids": SAMPLES.tolist(), "attention_mask": torch.ones_like(SAMPLES).tolist()}
        data = {"dataset": Dataset.from_dict(rows), "num_calibration_samples": len(SAMPLES)}
    model = AutoModelForCausalLM.from_pretrained(dense)
    oneshot(model=model, recipe=recipe, **data)
    model.save_pretrained(folder / "stored", save_compressed=True)
    AutoTokenizer.from_pretrained(dense).save_pretrained(folder / "stored")

    config = CompressedTensorsConfig(run_compressed=False)
    model = AutoModelForCausalLM.from_pretrained(folder / "stored", quantization_config=config)
    weights = {f"{name}.weight": x for name, x in layers_of(model.state_dict()).items()}
    save_meant(dense, folder, weights, model)


def gptqmodel(dense, folder, name):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    dynamic = {r"-:.*\.0\..*k_proj": {}, r"+:.*down_proj": {"bits": 8, "group_size": 32}}
    settings = {"bits": 4, "group_size": 128, "desc_act": False} | {
        "symmetric": {},
        "asymmetric": {"sym": False, "group_size": 32},
        "v2": {"sym": False, "format": "gptq_v2"},
        "8-bits": {"bits": 8},
        "desc_act": {"desc_act": True, "act_group_aware": False},
        "dynamic": {"dynamic": dynamic},
    }[name]
    model = GPTQModel.load(str(dense), QuantizeConfig(**settings, offload_to_disk=False))
    samples = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in SAMPLES]
    model.quantize(samples, backend=BACKEND.TORCH)
    model.save(str(folder / "stored"))

    how = {"backend": BACKEND.TORCH, "device": "cpu", "dtype": torch.float16}  # as its scales are
    model = GPTQModel.load(str(folder / "stored"), **how).model
    weights = {
        f"{name}.weight": module.dequantize_weight().T
        for name, module in model.named_modules()
        if hasattr(module, "qweight")
    }
    save_meant(dense, folder, weights, model)


def autoawq(dense, folder, name):
    """Its models do not import beside today's transformers, so its layers are used alone."""
    sys.modules["awq"] = module_from_spec(find_spec("awq"))  # without running its __init__
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors, weights, size = load_file(dense / "model.safetensors"), {}, int(name[1:])
    for module, weight in layers_of(tensors).items():
        low, high = weight.half().unflatten(1, (-1, size)).aminmax(dim=2)
        scales = (high - low) / 15
        zeros, linear = (
            (-low / scales).round().clamp(0, 15),
            torch.nn.Linear(*weight.shape[::-1], False),
        )
        ends = (((end - zeros) * scales).repeat_interleave(size, 1) for end in (0, 15))
        linear.weight.data = tensors.pop(f"{module}.weight").half().clamp(*ends)
        layer = WQLinear_GEMM.from_linear(linear, 4, size, False, scales.T, zeros.T)
        tensors |= {f"{module}.{part}": x for part, x in layer.state_dict().items()}
        weights[f"{module}.weight"] = dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales, 4, size
        ).T
    config = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}
    copy_with(dense, folder / "stored", tensors, quantization_config=config)
    save_meant(dense, folder, weights)


def transformers(dense, folder, name):
    """It quantises a whole model only on a GPU, so its conversion is called for each layer."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, tensors = FineGrainedFP8Config(), load_file(dense / "model.safetensors")
    layers = {f"{module}.weight": x for module, x in layers_of(tensors).items()}
    tensors |= Fp8Quantize(types.SimpleNamespace(quantization_config=config)).convert(layers)
    copy_with(dense, folder / "stored", tensors, quantization_config=config.to_dict())
    model = AutoModelForCausalLM.from_pretrained(folder / "stored")  # with no GPU, dequantised
    save_meant(dense, folder, {name: model.get_parameter(name).data for name in layers}, model)


def modelopt(dense, folder, name):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(dense)
    mtq.quantize(model, getattr(mtq, f"{name}_DEFAULT_CFG"), lambda model: model(SAMPLES))
    export_hf_checkpoint(model, export_dir=folder / "stored")
    AutoTokenizer.from_pretrained(dense).save_pretrained(folder / "stored")

    stored, weights = load_file(folder / "stored/model.safetensors"), {}
    for module, weight in layers_of(load_file(dense / "model.safetensors")).items():
        codes, scale = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
        if name == "FP8":
            held, more = FP8QTensor(weight.shape, torch.float32, codes), {}
        else:
            held = NVFP4QTensor(weight.shape, torch.float32, codes)
            more = {"double_scale": stored[f"{module}.weight_scale_2"], "block_sizes": {-1: 16}}
        weights[f"{module}.weight"] = held.dequantize(scale=scale, **more)
    save_meant(dense, folder, weights)


if __name__ == "__main__":
    library, dense, folder, *names = sys.argv[1:]
    os.chdir(folder)  # GPTQModel writes logs where it runs
    for name in names:
        with torch.no_grad():
            globals()[library](Path(dense), Path(folder, name), name)
