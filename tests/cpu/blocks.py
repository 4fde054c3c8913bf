"""Random quantised weights, and their values: by the `gguf` package, if it knows the format."""

import gguf
import torch

from ferrule import backend as fb
from ferrule.conformance.seeded_checkpoint import random_blocks

# Where a block's float16 factors lie, and about the largest weight that a factor of 1 gives.
FACTORS = {
    "q8_0": ([0], 128),
    "q4_0": ([0], 8),
    "q5_0": ([0], 16),
    "q4_k": ([0, 2], 945),
    "q5_k": ([0, 2], 1953),
    "q6_k": ([208], 4096),
    "q2_k": ([80, 82], 45),
    "q3_k": ([108], 128),
    "iq4_nl": ([0], 128),
}


def weight(name, in_features, out_features, *, fill=None):
    """All bytes but the factors' are random, or `fill`."""
    if name not in FACTORS:
        data = random_blocks(out_features, in_features, name, 0.3 / in_features**0.5, None)
        if fill is not None:
            block = fb.WEIGHT_FORMATS[name]
            num_code_bytes = block.num_values // (1 if "8" in name.partition("_")[0] else 2)
            data.view(-1, block.num_bytes)[:, -num_code_bytes:] = fill
        return fb.Weight(data, name)
    num_values, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
    shape = (out_features, in_features // num_values)
    data = torch.randint(256, (*shape, num_bytes), dtype=torch.uint8)
    if fill is not None:
        data.fill_(fill)
    offsets, largest = FACTORS[name]
    for at in offsets:
        factors = torch.randn(*shape, 1) / largest / in_features**0.5
        data[..., at : at + 2] = factors.half().view(torch.uint8)
    return fb.Weight(data.flatten(1), name)


def values(weight):
    if weight.format.upper() not in gguf.GGMLQuantizationType.__members__:
        return weight.dequantized(torch.float32)
    kind = gguf.GGMLQuantizationType[weight.format.upper()]
    return torch.from_numpy(gguf.quants.dequantize(weight.data.numpy(), kind))


def linear(name, in_features, out_features, *, bias=True, fill=None):
    spec = fb.LinearSpec(in_features=in_features, out_features=out_features)
    data = weight(name, in_features, out_features, fill=fill)
    return fb.Linear(spec, data, torch.randn(out_features) if bias else None)


def joined(*parts):
    out_features = sum(part.spec.out_features for part in parts)
    spec = fb.LinearSpec(in_features=parts[0].spec.in_features, out_features=out_features)
    return fb.JoinedLinear(spec, parts)


def whole_inputs(num_rows, width):
    """Inputs that rounding to 8 bits leaves alone, with unlike scales in their groups of 32."""
    levels = torch.randint(-127, 128, (num_rows, width // 32, 32))
    peaks = torch.randint(32, (num_rows, width // 32, 1))
    levels.scatter_(2, peaks, 127 - 254 * (peaks % 2))
    return (levels * 2.0 ** torch.randint(-9, -5, peaks.shape)).flatten(1)
