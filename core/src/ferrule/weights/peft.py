"""Reading a LoRA adapter as PEFT saves it. Safetensors need no torch, so a front end can do it."""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from .adapter import Adapter, Factors, Piece
from .peft_config import PeftConfig
from .source import ModelSource

_PIECE_BYTES = 16 << 20
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# A module's name in transformers and in its checkpoint may differ by these.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|text_model|decoder)\.)+")
_STORED_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_KINDS = {
    r"(\.bias|_bias)$": "a bias",
    r"lora_magnitude": "DoRA's magnitudes",
    r"vision|connector|projector": "the image encoder",
    r"lm_head|embed_|\b(wte|wpe)\b": "the embedding or the head",
    r"\b(experts|router|gate)\b": "the experts or their router",
}

Floats = NDArray[np.float32]


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Floats]


def read_adapter(
    source: ModelSource, targets: Mapping[str, tuple[int, int]], max_rank: int, dtype: str
) -> Adapter:
    """`targets` has the shape of each matrix that may change. Raises `ValueError` or `OSError`."""
    config, own_names = PeftConfig.load(source), {_WRAPPERS.sub("", t): t for t in targets}
    found: dict[str, tuple[str, _Stored, _Stored]] = {}
    for module, factors in _by_module(_open_weights(source)).items():
        if (target := own_names.get(_WRAPPERS.sub("", module))) is None:
            raise _out_of_reach(module)
        if len(factors) < 2:
            raise ValueError(f"it has only lora_{min(factors)} of {module}; save it again")
        down, up = factors["A"], factors["B"]
        if target in found:
            raise ValueError(f"it changes {target} twice; save it again with PEFT")
        _check_shapes(module, down, up, targets[target], config.rank(module))
        found[target] = module, down, up
    if (rank := max(down.shape[0] for _, down, _ in found.values())) > max_rank:
        raise ValueError(f"its rank is {rank} and max_lora_rank is {max_rank}; raise max_lora_rank")

    digest, size = sha256(), 0
    pieces: list[Piece] = []
    for target, (module, down, up) in sorted(found.items()):
        narrow = partial(_narrow, dtype=dtype, module=module)
        each = Factors(target, down.shape[0], narrow(down, 1), narrow(up, config.scale(module)))
        for part in (f"{target} {each.rank};".encode(), each.down, each.up):
            digest.update(part)
        size += len(each.down) + len(each.up)
        if not pieces or size > _PIECE_BYTES:
            pieces.append([])
            size = len(each.down) + len(each.up)
        pieces[-1].append(each)
    return Adapter(digest.digest(), pieces)


def _by_module(tensors: dict[str, _Stored]) -> dict[str, dict[str, _Stored]]:
    modules: dict[str, dict[str, _Stored]] = {}
    for name, tensor in tensors.items():
        if not (match := _FACTOR.fullmatch(name)):
            raise _out_of_reach(name)
        modules.setdefault(match[1], {})[match[2]] = tensor
    if not modules:
        raise ValueError("its weights hold no tensor; save it again with PEFT")
    return modules


def _out_of_reach(name: str) -> ValueError:
    if kind := next((kind for words, kind in _KINDS.items() if re.search(words, name)), None):
        return ValueError(
            f"it changes {kind} ({name!r:.200}), and only the projections of attention and of "
            "dense MLPs can be adapted; merge it into the model with PEFT's merge_and_unload"
        )
    return ValueError(
        f"it has {name!r:.200}, which is no LoRA factor of this model's attention or MLP; "
        "check that it was trained on this base model"
    )


def _check_shapes(module: str, down: _Stored, up: _Stored, own: tuple[int, int], rank: int) -> None:
    if (down.shape, up.shape) == ((rank, own[1]), (own[0], rank)):
        return
    is_rank_wrong = (up.shape[:1], down.shape[1:]) == (own[:1], own[1:])
    raise ValueError(
        f"its factors of {module} are {list(up.shape)} and {list(down.shape)}, where this model "
        f"and a rank of {rank} need {[own[0], rank]} and {[rank, own[1]]}; check that "
        + ("its config and weights belong together" if is_rank_wrong else "it is for this model")
    )


def _narrow(stored: _Stored, scale: float, dtype: str, module: str) -> bytearray:
    """Other requests multiply a slot by zero, so one infinity would spoil their logits too."""
    values: NDArray[Any]
    with np.errstate(all="ignore"):
        values = stored.read() * np.float32(scale)
        largest = 3.38e38 if dtype == "bfloat16" else np.finfo(dtype).max
        if not np.abs(values).max() <= largest:
            raise ValueError(
                f"its scaled factors of {module} hold NaN, or values beyond {dtype}; train it "
                "again, or use a wider dtype"
            )
    if dtype != "bfloat16":
        return bytearray(values.astype(dtype, order="C", copy=False).data)
    bits = values.view(np.uint32)  # NumPy has no bfloat16, so this rounds to the nearest even
    return bytearray((bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16, order="C").data)


def _open_weights(source: ModelSource) -> dict[str, _Stored]:
    path = source.file("adapter_model.safetensors") or source.file("adapter_model.bin")
    if path is None:
        raise ValueError("it has no adapter_model.safetensors or adapter_model.bin; download it")
    try:
        return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"its {path.name} is cut off, damaged or not plain floating-point weights "
            f"({type(error).__name__}: {brief(str(error))}); download it again"
        ) from error


def _open_safetensors(path: Path) -> dict[str, _Stored]:
    """The library checks the file, but cannot give NumPy a tensor in bfloat16."""
    with safe_open(path, "np") as checked, path.open("rb") as file:
        names = checked.keys()
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()

    def stored(entry: dict[str, Any]) -> _Stored:
        kind, shape = _STORED_TYPES[entry["dtype"]], tuple(entry["shape"])

        def read() -> Floats:
            offset = data_start + entry["data_offsets"][0]
            values = np.fromfile(path, kind, math.prod(shape), offset=offset).reshape(shape)
            if kind is np.uint16:
                return (values.astype(np.uint32) << 16).view(np.float32)
            return values.astype(np.float32, copy=False)

        return _Stored(shape, read)

    return {name: stored(header[name]) for name in names}


def _open_pickle(path: Path) -> dict[str, _Stored]:
    import torch

    tensors = torch.load(path, lambda storage, _: storage, weights_only=True)
    return {
        str(name): _Stored(tuple(tensor.shape), tensor.detach().float().numpy)
        for name, tensor in tensors.items()
    }
