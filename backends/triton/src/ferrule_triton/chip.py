"""What the kernels need to know of a GPU, and the one way that they are launched."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ferrule.backend import num_host_cores


@dataclass(frozen=True, kw_only=True)
class Chip:
    num_cores: int
    """Multiprocessors, or compute units."""
    is_hopper: bool = False
    """It has dependent launch, the bulk copy engine, and tiles that were measured on it."""
    has_gluon: bool = False
    """A Hopper, with the release of Triton that the Gluon kernels have run with."""
    reads_blocks: bool = True
    """Whether the kernels for the quantised formats are known to compile well for it."""
    has_fp8: bool = False
    """Its matrix unit multiplies e4m3, as a Hopper's does. On others, only weights are in FP8."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_fp8", self.has_fp8 or self.is_hopper)


class Launcher:
    """Launches one engine's kernels, and counts the variants that it has met."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._variants: set[object] = set()
        self._only_builds = False
        # From Triton 3.10 on, multiply-adds are fused only on request.
        self._options = {"CHAINED": chip.is_hopper, "enable_fp_fusion": True}
        if chip.is_hopper:
            self._options["launch_pdl"] = True

    @property
    def num_variants(self) -> int:
        return len(self._variants)

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        variant = kernel.run(
            *args, grid=grid, warmup=self._only_builds, **constants, **self._options
        )
        if not self._only_builds:
            self._variants.add(variant)

    def build(self, work: Callable[[], None]) -> None:
        """Compile, on every core, the kernels that `work` launches. None of them runs.

        Loading is left to the first launch. Triton's launchers are modules of one name, and two
        threads that import them at once can be handed each other's.
        """
        import triton  # here, since memory and transfers also serve backends that have none

        def compile_all() -> None:
            with triton.AsyncCompileMode(pool):
                work()

        pool = ThreadPoolExecutor(min(num_host_cores(logical=True), 16))
        self._only_builds = True
        try:
            contextvars.copy_context().run(compile_all)  # an interrupted mode stays set
        finally:
            self._only_builds = False
            pool.shutdown(cancel_futures=True)


def cdiv(a: Any, b: Any) -> Any:
    """Triton's own goes through its constexpr machinery, which costs microseconds."""
    return -(-a // b)


def power_of_two(size: int) -> int:
    """The least that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()
