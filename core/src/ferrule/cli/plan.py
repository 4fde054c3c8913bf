"""`ferrule plan`: whether a model fits a device, with neither at hand."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from ferrule.worker.units import dtype_name, format_bytes

from .model_flags import add_model_flags, byte_size, named_model
from .table import format_table

if TYPE_CHECKING:
    from ferrule.worker.memory_plan import MemoryPlan, StepCost


def add_commands(commands: Any) -> None:
    summary = "show whether a model fits a device, with neither the chip nor the weights"
    parser = commands.add_parser("plan", help=summary, description=summary)
    parser.add_argument(
        "--device-memory",
        required=True,
        type=byte_size,
        metavar="SIZE",
        help="all the memory of one device, such as 96GiB or 80GB",
    )
    add_model_flags(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    engine_args, config, model = named_model(args, "plan")

    from ferrule.worker.memory_plan import memory_plan  # imports torch

    plan = memory_plan(config, model, args.device_memory)
    heading = _heading(engine_args.model, plan) + _devices(plan, engine_args.data_parallel_size)
    fits, verdict = _verdict(plan, args.device_memory)
    sections = heading, _steps(plan), _memory(plan, args.device_memory), verdict
    print(*sections, sep="\n\n")
    return 0 if fits else 1


def _heading(name: str, plan: MemoryPlan) -> str:
    return (
        f"{name} on {plan.device} in {dtype_name(plan.setup.dtype)}: steps of up to "
        f"{plan.setup.limits.max_num_tokens:,} tokens and {plan.max_num_seqs:,} sequences, "
        f"blocks of {plan.setup.block_size} tokens"
    )


def _devices(plan: MemoryPlan, num_replicas: int) -> str:
    place = plan.setup.options.placement
    if (count := place.world_size * num_replicas) == 1:
        return ""
    capacity = f" The KV capacity is that of each of {num_replicas} replicas." * (num_replicas > 1)
    return f"\nIt takes {count} devices. This is the fullest, rank {place.rank}.{capacity}"


def _steps(plan: MemoryPlan) -> str:
    def row(number: int, step: StepCost) -> list[str]:
        tensor = step.largest
        return [
            str(number) if step.is_compiled else "eager",
            *(f"{size:,}" for size in step.shape),
            format_bytes(step.peak_bytes),
            format_bytes(tensor.nbytes),
            f"{dtype_name(tensor.dtype)}{list(tensor.shape)}",
        ]

    sizes = ("Tokens", "Seqs", "Query", "Context blocks", "All blocks")
    header = ("Bucket", *sizes, "Temporaries", "Largest tensor", "")
    return format_table(header, [row(*each) for each in enumerate(plan.steps, 1)], str.rjust)


def _memory(plan: MemoryPlan, memory_bytes: int) -> str:
    share = plan.setup.options.memory_utilization
    rows = {
        "Device": memory_bytes,
        f"The engine's share ({share:g})": int(memory_bytes * share),
        "  Weights": plan.weight_bytes,
        "  Sampler state": plan.state_bytes,
        "  Largest step": plan.peak_bytes,
        "  Kept by the backend": plan.reserve_bytes,
        "  KV cache": plan.cache_bytes,
    }
    if plan.image_bytes:
        rows["  Encoding images"] = plan.image_bytes
    if plan.num_state_slots:
        rows[f"  Recurrent states ({plan.num_state_slots:,} slots)"] = plan.recurrent_bytes
    return format_table(("Memory", ""), [(k, format_bytes(v)) for k, v in rows.items()], str.rjust)


def _verdict(plan: MemoryPlan, memory_bytes: int) -> tuple[bool, str]:
    num_tokens, limit = plan.max_blocks * plan.setup.block_size, plan.max_model_len
    if not plan.num_blocks:
        if plan.weight_bytes > memory_bytes:
            return False, "It does not fit: the weights alone are larger than the device."
        return False, (
            "It does not fit: no room is left for a KV cache. Raise --gpu-memory-utilization, "
            "or lower --max-num-batched-tokens or --max-num-seqs."
        )
    if (excess := plan.other_bytes + plan.cache_bytes - memory_bytes) > 0:
        over = format_bytes(excess)
        return False, f"It does not fit: the KV cache that was asked for is {over} over."
    capacity = (
        f"It fits. KV capacity: {num_tokens:,} tokens in {plan.max_blocks:,} blocks, "
        f"enough for {num_tokens / limit:.1f} contexts of {limit:,} tokens."
    )
    if plan.max_blocks > plan.num_blocks:
        capacity += " That counts the states' memory, which the two share as needed."
    return True, capacity + " Longer requests will be refused." * (num_tokens < limit)
