"""What `ferrule explain` prints for one rank."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ferrule.backend import (
    AttentionSpec,
    CausalConvSpec,
    ExpertMLPSpec,
    Node,
    OpaqueSpec,
    ScanSpec,
    Work,
)
from ferrule.worker.costs import Cost, StepSize, cost_of, token_bytes
from ferrule.worker.explain import Explanation
from ferrule.worker.profile import Limits
from ferrule.worker.units import dtype_name, format_bytes

from ..table import format_table
from .listing import Section, runs_of_work, sections, short_name

Row = Sequence[str] | str
"""The cells of a row, or a title that stands above some."""


def report(name: str, rank: Explanation) -> str:
    if len(rank.graph.nodes) == 1:
        return _whole(name, rank)
    parts = sections(rank.graph)
    texts = [_heading(name, rank), _graph(rank, parts), _fallbacks(rank), _reads(rank)]
    return "\n\n".join([*texts, profile(rank)] if rank.limits else texts)


def profile(rank: Explanation) -> str:
    """The device's rates, and each kernel's time against them."""
    limits = rank.limits
    assert limits
    parts = sections(rank.graph)
    steps = (_times(rank, parts, step, limits) for step in rank.seconds)
    return "\n\n".join([_device(rank, limits), *steps])


def _whole(name: str, rank: Explanation) -> str:
    """Code that could not be recorded is one op, whose reads and limits are unknown."""
    spec = rank.graph.nodes[0].work[0].spec
    assert isinstance(spec, OpaqueSpec)
    lines = [
        f"{name} on {rank.device} has no graph: {spec.name} runs whole, because {spec.reason}.",
        "The backend computes its attention and matmuls, and PyTorch the rest.",
        *(f"{_step_name(rank, s)} takes {_duration(sum(t))}." for s, t in rank.seconds.items()),
    ]
    return "\n".join(lines)


def _heading(name: str, rank: Explanation) -> str:
    setup, nodes = rank.attention.setup, rank.graph.nodes
    place = setup.options.placement
    where = f", stage {place.stage + 1} of {place.num_stages}" * (place.num_stages > 1)
    where += f", the first of {place.tensor_size} ranks" * (place.tensor_size > 1)
    num_ops = sum(len(node.work) for node in nodes)
    return (
        f"{name} on {rank.device} in {dtype_name(setup.dtype)}{where}: {num_ops:,} ops in "
        f"{_count(len(nodes), 'call')}, with {format_bytes(rank.weight_bytes)} of weights"
    )


def _graph(rank: Explanation, parts: list[Section]) -> str:
    def rows(section: Section) -> Iterator[Row]:
        yield section.title
        for lines, (node, *_) in zip(section.kernels, section.copies, strict=True):
            for line, run in zip(lines, runs_of_work(node), strict=True):
                num_bytes = int(_cost(rank, rank.decode, [(node, run)]).num_bytes)
                yield *line, format_bytes(num_bytes) if num_bytes else ""

    header = "Kernel", "Ops", "On", "Reads"
    return _table(header, [row for section in parts for row in rows(section)], num_left=3)


def _fallbacks(rank: Explanation) -> str:
    if not rank.knows_kernels:
        return f"The {rank.device} backend has no planner, so its kernels show only with --profile."
    left = [node for node in rank.graph.nodes if not node.kernel]
    if not left:
        return "Every op has a kernel."
    if len(left) == len(rank.graph.nodes) and not any(node.refusal for node in left):
        return f"The {rank.device} backend has no kernels: it runs or compiles the ops' references."
    causes = Counter(
        (work.kind, node.refusal or "the backend has no kernel for it")
        for node in left
        for work in node.work
    )
    lines = (f"  {count} {kind}: {why}" for (kind, why), count in causes.most_common())
    return "\n".join(["These ops fall back to their references in PyTorch:", *lines])


def _reads(rank: Explanation) -> str:
    step, nodes = rank.decode, rank.graph.nodes

    def cost(*kinds: type) -> Cost:
        picked = [(node, [w for w in node.work if isinstance(w.spec, kinds)]) for node in nodes]
        return _cost(rank, step, picked)

    specs = [work.spec for node in nodes for work in node.work]
    caches = [spec.cache for spec in specs if isinstance(spec, AttentionSpec)]
    each_token = format_bytes(int(sum(token_bytes(spec, rank.attention) for spec in caches)))
    held = sum(w.weight_bytes for n in nodes for w in n.work if isinstance(w.spec, ExpertMLPSpec))
    total, experts = cost(object), cost(ExpertMLPSpec).weight_bytes
    states = cost(CausalConvSpec, ScanSpec).cache_bytes
    rows = [
        ("Weights", total.weight_bytes - experts, ""),
        *[("Active experts", experts, f"of {format_bytes(held)}")] * bool(held),
        ("KV cache", total.cache_bytes - states, f"{each_token} for each token"),
        *[("States", states, "which it also writes")] * bool(states),
        ("In all", total.num_bytes, ""),
    ]
    lines = (f"  {what:<14}{format_bytes(int(size)):>12}   {note}" for what, size, note in rows)
    return "\n".join([f"{_step_name(rank, step)} reads:", *map(str.rstrip, lines)])


def _device(rank: Explanation, limits: Limits) -> str:
    dtype = dtype_name(rank.attention.setup.dtype)
    rates = ", ".join(
        f"{rate / 1e9:,.0f} Gop/s in {dtype if format == 'dense' else format}"
        for format, rate in limits.operations_per_second.items()
    )
    notes = [
        f"Measured on this device: {limits.bytes_per_second / 1e9:,.1f} GB/s from memory, {rates}.",
        *["The weights are random."] * rank.has_random_weights,
        *["This rank ran alone, so collectives took no time."]
        * (rank.attention.setup.options.placement.world_size > 1),
    ]
    return "\n".join(notes)


def _times(rank: Explanation, parts: list[Section], step: StepSize, limits: Limits) -> str:
    total = sum(rank.seconds[step])

    def limit(node: Node) -> tuple[float, str]:
        times = [limits.seconds(_cost(rank, step, [(node, [w])]), w.formats) for w in node.work]
        reading, arithmetic = map(sum, zip(*times, strict=True))
        return max((reading, "memory"), (arithmetic, "arithmetic"))

    def rows(section: Section) -> Iterator[Row]:
        yield section.title
        for copies in section.copies:
            node, times = copies[0], [seconds[each] for each in copies]
            time, (least, bound) = statistics.fmean(times), limit(node)
            against = (
                (_duration(least), f"{least / time:.0%}", bound) if least > time / 200 > 0 else ()
            )
            label = node.kernel or f"torch {node.work[0].kind}"
            name = next((short_name(work) for work in node.work if work.formats), "")
            yield label, name, f"{sum(times) / total:.1%}", _duration(time), *(against or [""] * 3)

    least = sum(limit(node)[0] for node in rank.graph.nodes)
    doubt = " So the rates were measured too low: is the device busy?" * (least > total)
    verdict = (
        f"{_step_name(rank, step)} takes {_duration(total)}. Its limit is {_duration(least)}, "
        f"so it reaches {least / total:.0%}.{doubt}"
    )
    if rank.is_one_program:
        return f"{verdict} It is one program, with no kernels to time apart."
    seconds = dict(zip(rank.graph.nodes, rank.seconds[step], strict=True))
    header = "Kernel", "On", "Of step", "Time", "Limit", "Reached", "Bound by"
    table = _table(header, [row for section in parts for row in rows(section)], num_left=2)
    return f"{verdict}\n\n{table}"


def _cost(rank: Explanation, step: StepSize, works: Iterable[tuple[Node, Iterable[Work]]]) -> Cost:
    costs = [cost_of(work, node, step, rank.attention) for node, run in works for work in run]
    return Cost(*map(sum, zip(*costs, strict=True)))


def _step_name(rank: Explanation, step: StepSize) -> str:
    tokens = _count(step.context_len, "token")
    if step is rank.prefill:
        return f"A prefill of {tokens}"
    return f"A decode step for {_count(step.num_seqs, 'sequence')} of {tokens}"


def _table(header: Sequence[str], rows: list[Row], *, num_left: int) -> str:
    """Titles take no part in the columns, which stand a little to their right."""
    cells = [row for row in rows if not isinstance(row, str)]
    top, *lines = format_table(header, cells, str.rjust, num_left=num_left).splitlines()
    rest = iter(lines)
    return "\n".join([f"  {top}", *(x if isinstance(x, str) else f"  {next(rest)}" for x in rows)])


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
