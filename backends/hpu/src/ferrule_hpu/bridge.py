"""Every call that this package makes into Intel's PyTorch bridge."""

import logging
import os
import subprocess
from collections.abc import Callable, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

logger = logging.getLogger(__name__)

_LIST_MODULES = ("hl-smi", "-Q", "module_id", "-f", "csv,noheader")
_RECIPE_CACHE_MB = 8192
_MAX_VARIANTS = 4096  # of one function. Dynamo's default is 8, after which it stops compiling


class Bridge:
    """Making one starts no device."""

    def __init__(self) -> None:
        _set_environment()
        from habana_frameworks.torch import core, hpu
        from habana_frameworks.torch.hpex import kernels, normalization
        from habana_frameworks.torch.hpu import metrics
        from habana_frameworks.torch.utils.internal import is_lazy

        self._core, self._hpu, self._metrics = core, hpu, metrics
        self._kernels, self._normalization = kernels, normalization
        self.is_lazy: bool = is_lazy()

    def count_cards(self) -> int:
        return self._hpu.device_count() if self._hpu.is_available() else 0

    def start(self, index: int | None = None) -> None:
        """Take that card among the visible ones. With no index, the bridge takes any free one."""
        if index is not None:
            modules = _visible_modules()
            if index >= len(modules):
                raise ValueError(
                    f"a worker needs card number {index + 1} and {len(modules)} are visible; "
                    "lower the parallel sizes, or check HABANA_VISIBLE_MODULES"
                )
            os.environ["HLS_MODULE_ID"] = modules[index]
        self._hpu.init()

    def register_hccl(self) -> None:
        import habana_frameworks.torch.distributed.hccl  # noqa: F401

    def mark_step(self) -> None:
        """In lazy mode, end the graph here: compile what is pending if it is new, and launch it."""
        if self.is_lazy:
            self._core.mark_step()

    def wait(self) -> None:
        self.mark_step()
        self._hpu.synchronize()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For eager mode: a recipe for each shape that `function` meets."""
        limits = torch._dynamo.config.patch(
            recompile_limit=_MAX_VARIANTS, accumulated_recompile_limit=_MAX_VARIANTS
        )
        compiled = torch.compile(function, backend="hpu_backend", dynamic=False)
        return limits(compiled)

    def graphed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For lazy mode: the first call captures an HPU graph, and later ones replay it."""
        return self._hpu.wrap_in_hpu_graph_func(function)

    def num_compilations(self) -> int:
        return dict(self._metrics.metric_global("graph_compilation").stats())["TotalNumber"]

    def host_fallbacks(self) -> set[str]:
        return set(dict(self._metrics.metric_global("cpu_fallback").stats())["FallbackOps"])

    def memory(self) -> tuple[int, int]:
        """Bytes in use, and in all."""
        self.wait()
        free, total = self._hpu.mem_get_info()
        return total - free, total

    def peak_bytes(self, run: Callable[[], None]) -> int:
        used, _ = self.memory()
        self._hpu.reset_peak_memory_stats()
        run()
        self.wait()
        return self._hpu.max_memory_allocated() - used

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The kernel gives float32 if `weight` has another dtype than `x`, as Gemma's has."""
        return self._normalization.FusedRMSNorm.apply(x[None], weight, eps)[0].to(x.dtype)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """[num_tokens, num_heads, dim] by [num_tokens, 1, dim], which may be float32."""
        mode = self._kernels.RotaryPosEmbeddingMode.BLOCKWISE
        return self._kernels.apply_rotary_pos_emb(heads, cos, sin, None, 0, mode).to(heads.dtype)

    def sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float, softmax: str
    ) -> Tensor:
        """Each is [1, heads, length, head_dim]. The kernel never holds all the scores at once."""
        dropout, is_causal, is_tiled = 0.0, False, True
        return self._kernels.FusedSDPA.apply(
            query, key, value, bias, dropout, is_causal, scale, softmax, is_tiled
        )

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        ups: Sequence[Tensor],
        downs: Sequence[Tensor],
        *,
        activation: str,
        first: int,
    ) -> Tensor:
        """What the experts from `first` on add. Each matrix is [out_features, in_features]."""
        is_permuted, last = True, first + len(ups) - 1
        return torch.ops.hpu.mixture_of_experts.fused_weights(
            x, chosen, shares, ups, downs, is_permuted, activation, first, last
        )


def _visible_modules() -> list[str]:
    """A container's cards keep the module ids that they have on the host, which may have gaps."""
    if named := os.environ.get("HABANA_VISIBLE_MODULES"):
        return named.replace(",", " ").split()
    try:
        listed = subprocess.check_output(_LIST_MODULES, text=True, timeout=60)
        return sorted(listed.split(), key=int)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise RuntimeError(
            f"hl-smi did not list the cards' module ids ({error}); name them in "
            "HABANA_VISIBLE_MODULES, such as 0,1"
        ) from error


def _set_environment() -> None:
    """Defaults only. Weight sharing patches `nn.Module`, to do what the core has done already."""
    os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")
    os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
    is_chosen = os.environ.keys() & {"PT_HPU_RECIPE_CACHE_CONFIG", "PT_RECIPE_CACHE_PATH"}
    if not is_chosen and (folder := _recipe_folder()):
        os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = f"{folder},false,{_RECIPE_CACHE_MB}"


def _recipe_folder() -> Path | None:
    """The bridge stops at a folder that it cannot make, as under a read-only home."""
    try:
        release = version("habana-torch-plugin")
    except PackageNotFoundError:
        release = f"torch-{torch.__version__}"
    try:
        folder = platformdirs.user_cache_path("ferrule") / f"hpu-{release}"
        folder.mkdir(parents=True, exist_ok=True)
        if "," in str(folder) or not os.access(folder, os.W_OK):
            raise OSError(f"{folder} is read-only, or has a comma in its name")
    except (OSError, RuntimeError) as error:  # the second, for a user with no home
        logger.warning("Recipes are not kept between starts (%s); set XDG_CACHE_HOME", error)
        return None
    return folder
