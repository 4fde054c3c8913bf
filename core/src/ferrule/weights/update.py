"""New values for some or all of a model's tensors."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ferrule.backend.buffers import HOST, NO_DATA

from .checkpoint import map_files
from .named import NamedTensors
from .source import ModelSource

Tensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
IN_A_LAYER = re.compile(r"\.\d+\.")


class WeightUpdate(NamedTensors):
    """A checkpoint in which a tensor that was not given has its shape and no data.

    Attributes:
        was_read: Whether a model has asked it for anything.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__("the update", dict(tensors))
        self.was_read = False

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self)

    def take(self, name: str, *shape: int) -> Tensor:
        """Vectors come on the host, as from a file: a device's `exp` may round otherwise."""
        self.was_read = True
        if name not in self:
            return torch.empty(shape, device=NO_DATA)
        tensor = super().take(name, *shape)
        return tensor.to(HOST) if tensor.ndim == 1 and not tensor.is_meta else tensor

    def _mismatch(self, problem: str) -> ValueError:
        return ValueError(
            f"no weight was changed: {problem}; pass the names and shapes that transformers' "
            "named_parameters() gives for this model"
        )


def by_name(weights: Tensors) -> dict[str, Tensor]:
    """It copies no tensor."""
    tensors: dict[str, Tensor] = {}
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        match pair:
            case str(name), Tensor() if name in tensors:
                raise ValueError(f"weights has {name} twice; pass each tensor once")
            case str(name), Tensor() as tensor if _is_plain(tensor):
                tensors[name] = tensor.detach()
            case str(name), _:
                raise ValueError(
                    f"weights: {name} must be a dense tensor with its data; gather a sharded one "
                    "first, as with full_tensor()"
                )
            case _:
                raise ValueError(
                    f"weights must hold (name, tensor) pairs, not a {type(pair).__name__}; pass "
                    "model.named_parameters()"
                )
    if not tensors:
        raise ValueError("weights is empty; pass at least one (name, tensor) pair")
    if isinstance(weights, Iterator):
        _check_outlived(tensors)
    return tensors


def read_folder(folder: str, load_format: str) -> dict[str, Tensor]:
    """Views of the files that `save_pretrained` wrote."""
    if not Path(folder).expanduser().is_dir():
        raise ValueError(f"{folder!r:.300} is no folder; pass the one that holds the new weights")
    paths = ModelSource(folder).weight_files(load_format)
    if load_format == "safetensors" and any(path.suffix != ".safetensors" for path in paths):
        raise ValueError(f"the index in {folder!r:.300} names other files than safetensors")
    return by_name(map_files(paths))


def _check_outlived(tensors: Mapping[str, Tensor]) -> None:
    """A generator that gathers shards may free each tensor, or reuse it, once it has yielded it.

    A tied head and its embedding are the only ones that share memory by right.
    """
    firsts: dict[tuple[torch.device, int], str] = {}
    for name, tensor in tensors.items():
        if not tensor.numel():
            continue
        if not tensor.untyped_storage().nbytes():
            problem = f"the memory of {name} was freed"
        elif (first := firsts.setdefault((tensor.device, tensor.data_ptr()), name)) != name and (
            IN_A_LAYER.search(f"{first} {name}") or tensors[first].shape != tensor.shape
        ):
            problem = f"{name} has the memory of {first}"
        else:
            continue
        raise ValueError(
            f"no weight was changed: {problem}, and weights are read only after the last pair; "
            "yield clones, or make a call for each batch of tensors"
        )


def _is_plain(tensor: Tensor) -> bool:
    has_data = not tensor.is_meta and tensor.layout is torch.strided
    return has_data and type(tensor.detach()) is Tensor
