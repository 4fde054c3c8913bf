"""Reading a LoRA adapter as PEFT saves it. Safetensors need no torch, so a front end can do it."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from reprlib import repr as brief

import numpy as np
from safetensors import SafetensorError, safe_open

from .adapter import Adapter, ExpertSizes, Factors, Floats, Piece, SavedFactors, SavedTensor
from .peft_base import holds_matrix, names_one_model
from .peft_config import PeftConfig
from .peft_experts import layer_of, stack_layer
from .source import ModelSource

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PIECE_BYTES = 16 << 20
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
# What torch.compile, FSDP, DDP, checkpointing and PEFT's own state_dict leave in a tensor's name.
_OF_TRAINING = re.compile(
    r"^(module\.|_orig_mod\.)+|\b_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.|(?<=_[AB])\.default\b"
)
_BASE_WEIGHT = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.weight")
# A module's name in transformers and in its checkpoint may differ by these.
_WRAPPERS = re.compile(r"^((model|backbone|transformer|language_model|text_model|decoder)\.)+")
_HEAD, _EMBEDDING = "lm_head", re.compile(r".*\b(embed_tokens|embed_in|embeddings|wte)")
_ROUTER = re.compile(r".*\blayers\.(\d+)\.(?:\w+\.)?(?:gate|router)(?:\.layer|\.proj)?")
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_KINDS = {
    "kv_b_proj": "the matrix that latent attention absorbs",
    r"(\.bias|_bias)$": "a bias",
    r"lora_magnitude": "DoRA's magnitudes",
    r"vision|connector|projector": "the image encoder",
    r"embed_positions|\bwpe\b": "the position embedding",
    r"norm|\bln_": "a norm",
}

Shapes = Mapping[str, tuple[int, int]]
Stamp = tuple[tuple[int, ...], ...]


def read_adapter(
    source: ModelSource,
    targets: Shapes,
    max_rank: int,
    dtype: str,
    base: ModelSource | None = None,
    experts: Mapping[int, ExpertSizes] = {},
) -> Adapter:
    """Read, check and scale an adapter. Raises `ValueError` or `OSError`.

    `targets` has the shape of each matrix that may change, an embedding's transposed. `base` is
    the model, unless its weights are random. `experts` are those that may change, by layer.
    """
    config, saved = PeftConfig.load(source), _open_weights(source)
    tensors = {_OF_TRAINING.sub("", name): tensor for name, tensor in saved.items()}
    if len(tensors) < len(saved):
        raise ValueError("it has a tensor under two names; save it again with PEFT")
    for name in [name for name in tensors if not _FACTOR.fullmatch(name)]:
        _check_base_weight(name, tensors.pop(name), targets, base)
    found = _by_target(_by_module(tensors), targets, experts, config)
    if (rank := max(each.rank for each in found.values())) > max_rank:
        raise ValueError(f"its rank is {rank} and max_lora_rank is {max_rank}; raise max_lora_rank")

    digest, size = sha256(), 0
    pieces: list[Piece] = []
    for target, (module, down, up, scale) in sorted(found.items()):
        narrow = partial(_narrow, dtype=dtype, module=module)
        each = Factors(target, down.shape[-2], narrow(down, 1), narrow(up, scale))
        for part in (f"{target} {each.rank};".encode(), each.down, each.up):
            digest.update(part)
        size += len(each.down) + len(each.up)
        if not pieces or size > _PIECE_BYTES:
            pieces.append([])
            size = len(each.down) + len(each.up)
        pieces[-1].append(each)
    if base and config.base_model and not names_one_model(config.base_model, base.name):
        logger.warning(
            "The LoRA adapter at %r was trained on %.200r, and the model is %r. Unless those are "
            "the same weights, its answers will be poor",
            *(source.name, config.base_model, base.name),
        )
    return Adapter(digest.digest(), pieces)


def stamp_of(folder: str) -> Stamp:
    """Give what changes whenever an adapter is saved. It is empty if the folder holds none."""

    def of(name: str) -> tuple[int, ...]:
        status = os.stat(os.path.join(os.path.expanduser(folder), name))
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    for name in _WEIGHT_FILES:
        with suppress(OSError, ValueError):
            return of(name), of("adapter_config.json")
    return ()


def _bare(module: str) -> str:
    if router := _ROUTER.fullmatch(module):
        return f"router.{router[1]}"
    return _HEAD if module == "embed_out" else _WRAPPERS.sub("", module)


def _by_target(
    modules: dict[str, dict[str, SavedTensor]],
    targets: Shapes,
    experts: Mapping[int, ExpertSizes],
    config: PeftConfig,
) -> dict[str, SavedFactors]:
    own_names = {_bare(target): target for target in targets}
    found: dict[str, SavedFactors] = {}
    by_layer: dict[int, dict[str, tuple[SavedTensor, SavedTensor]]] = {}
    for module, factors in modules.items():
        target, layer = own_names.get(_bare(module)), layer_of(module)
        if target is None and layer not in experts:
            raise _out_of_reach(module, has_experts=bool(experts))
        if len(factors) < 2:
            raise ValueError(f"it has only lora_{min(factors)} of {module}; save it again")
        if target in found:
            raise ValueError(f"it changes {target} twice; save it again with PEFT")
        if target:
            found[target] = config.factors(module, factors["A"], factors["B"], targets[target])
        elif layer is not None:
            by_layer.setdefault(layer, {})[module] = factors["A"], factors["B"]
    for layer, pairs in by_layer.items():
        found |= stack_layer(layer, pairs, experts[layer], config)
    return found


def _by_module(tensors: dict[str, SavedTensor]) -> dict[str, dict[str, SavedTensor]]:
    modules: dict[str, dict[str, SavedTensor]] = {}
    for name, tensor in tensors.items():
        match = _FACTOR.fullmatch(name)
        assert match
        modules.setdefault(match[1], {})[match[2]] = tensor
    if not modules:
        raise ValueError("its weights hold no tensor of LoRA; save it again with PEFT")
    return modules


def _check_base_weight(
    name: str, saved: SavedTensor, targets: Shapes, base: ModelSource | None
) -> None:
    """PEFT saves the whole embedding and head beside their factors, in case they were resized."""
    module = _bare(match[1]) if (match := _BASE_WEIGHT.fullmatch(name)) else ""
    embedding = next(target for target in targets if _EMBEDDING.fullmatch(target))
    if module not in (_HEAD, _bare(embedding)):
        raise _out_of_reach(name)
    # A tied head is stored as the embedding.
    names = [*(target for target in targets if _bare(target) == module), embedding]
    own_shape = targets[embedding][::-1]
    if saved.shape != own_shape:
        problem = f"is {list(saved.shape)} where this model's is {list(own_shape)}"
    elif base and not holds_matrix(base, names, saved.read()):
        problem = "differs from this model's: it was trained in full, or is another model's"
    else:
        return
    raise ValueError(
        f"its own copy of {module} {problem}; merge it into its base model with PEFT's "
        "merge_and_unload"
    )


def _out_of_reach(name: str, *, has_experts: bool = True) -> ValueError:
    if not has_experts and (layer_of(name) is not None or _ROUTER.fullmatch(name)):
        return ValueError(
            f"it changes experts or their router ({name!r:.200}), which needs a mixture with "
            "enable_expert_lora=True (--enable-expert-lora)"
        )
    if kind := next((kind for words, kind in _KINDS.items() if re.search(words, name)), None):
        return ValueError(
            f"it changes {kind} ({name!r:.200}), and only attention, MLPs, the embedding "
            "and the head can be adapted; merge it into the model with PEFT's merge_and_unload"
        )
    return ValueError(
        f"it has {name!r:.200}, which is no LoRA factor of any matrix of this model; "
        "check that it was trained on this base model"
    )


def _narrow(stored: SavedTensor, scale: float, dtype: str, module: str) -> bytearray:
    """Other requests multiply a slot by zero, so one infinity would spoil their logits too."""
    import ml_dtypes

    with np.errstate(all="ignore"):
        values = stored.read() * np.float32(scale)
        if not np.abs(values).max() <= ml_dtypes.finfo(dtype).max:
            raise ValueError(
                f"its scaled factors of {module} hold NaN, or values beyond {dtype}; train it "
                "again, or use a wider dtype"
            )
    return bytearray(values.astype(dtype).tobytes())


def _open_weights(source: ModelSource) -> dict[str, SavedTensor]:
    if (path := next(filter(None, map(source.file, _WEIGHT_FILES)), None)) is None:
        raise ValueError(f"it has no {' or '.join(_WEIGHT_FILES)}; download it")
    try:
        return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"its {path.name} is cut off, damaged or not plain floating-point weights "
            f"({type(error).__name__}: {brief(str(error))}); download it again"
        ) from error


def _open_safetensors(path: Path) -> dict[str, SavedTensor]:
    # It gives NumPy, and so safetensors, bfloat16. Its import is too slow for every start.
    import ml_dtypes  # noqa: F401

    file = safe_open(path, "np", backend="pread")  # a mapped file that is saved again is a SIGBUS

    def read(name: str) -> Floats:
        try:
            return np.asarray(file.get_tensor(name), np.float32)
        except SafetensorError as error:
            raise ValueError(f"its {path.name} was cut off while it was read; try again") from error

    def stored(name: str) -> SavedTensor:
        if (kind := (header := file.get_slice(name)).get_dtype()) not in _FLOAT_TYPES:
            raise TypeError(f"{name} is {kind}")
        return SavedTensor(tuple(header.get_shape()), partial(read, name))

    return {name: stored(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)


def _open_pickle(path: Path) -> dict[str, SavedTensor]:
    import torch

    tensors = torch.load(path, lambda storage, _: storage, weights_only=True)
    return {
        str(name): SavedTensor(tuple(tensor.shape), tensor.detach().float().numpy)
        for name, tensor in tensors.items()
    }
