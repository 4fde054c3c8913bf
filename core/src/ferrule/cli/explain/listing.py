"""A lowered graph in words: a line or a few for each kernel, and equal layers once."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, groupby, pairwise, product
from string import ascii_lowercase
from typing import NamedTuple

from ferrule.backend import (
    AttentionSpec,
    EmbeddingSpec,
    ExpertMLPSpec,
    Graph,
    LatentAttentionSpec,
    LinearSpec,
    Node,
    OpaqueSpec,
    Region,
    Work,
)


class Line(NamedTuple):
    """Some of a kernel's ops, of which at most one is worth describing.

    Attributes:
        call: As "c = matmul(a, b)", in the kernel's first line.
    """

    call: str
    ops: str
    description: str


class Section(NamedTuple):
    """Layers that read the same, or what lies around them.

    Attributes:
        kernels: The lines of each.
        copies: For each kernel, its nodes: one in each of the layers.
    """

    title: str
    kernels: tuple[tuple[Line, ...], ...]
    copies: list[tuple[Node, ...]]


def sections(graph: Graph) -> list[Section]:
    alike: dict[object, tuple[tuple[tuple[Line, ...], ...], list[Region]]] = {}
    for region in graph.regions():
        kernels = _kernels(region, graph)
        key = region if region.nodes[0].layer is None else kernels
        alike.setdefault(key, (kernels, []))[1].append(region)
    return [
        Section(_title(regions, graph), kernels, [*zip(*(r.nodes for r in regions), strict=True)])
        for kernels, regions in alike.values()
    ]


def runs_of_work(node: Node) -> list[list[Work]]:
    """The ops of each of its lines."""
    runs: list[list[Work]] = [[]]
    for work in node.work:
        if _description(work) and any(map(_description, runs[-1])):
            runs.append([])
        runs[-1].append(work)
    return runs


def short_name(work: Work) -> str:
    """Less the part that names its layer."""
    return re.sub(r"^.*?\.\d+\.", "", work.name)


def _kernels(region: Region, graph: Graph) -> tuple[tuple[Line, ...], ...]:
    """Matrices get letters, anew in each region. Indices and caches are left out."""
    letters = ("".join(each) for n in count(1) for each in product(ascii_lowercase, repeat=n))
    names = {value: name for name, value in graph.outputs.items()}
    made = (value for node in region.nodes for value in node.outputs)
    for value in (*region.inputs, *made):
        if value.width and value not in names:
            names[value] = next(letters)

    def lines(node: Node) -> Iterator[Line]:
        inputs, outputs = (
            ", ".join(names[value] for value in values if value in names)
            for values in (node.inputs, node.outputs)
        )
        call = f"{outputs} = " * bool(outputs) + f"{node.kernel or 'torch'}({inputs})"
        for run in runs_of_work(node):
            yield Line(call, _counted(work.kind for work in run), "".join(map(_description, run)))
            call = ""

    return tuple(tuple(lines(node)) for node in region.nodes)


def _description(work: Work) -> str:
    name, formats = short_name(work), "+".join(dict.fromkeys(work.formats))
    formats = "" if formats == "dense" else formats
    match spec := work.spec:
        case LinearSpec():
            words = [name, f"{spec.out_features}x{spec.in_features}", formats]
        case EmbeddingSpec():
            words = [name, f"{spec.vocab_size}x{spec.hidden_size}", formats]
        case ExpertMLPSpec():
            sizes = f"{spec.num_active} of {spec.num_experts}, {spec.inner_size} wide"
            words = [name, sizes + ", no gate" * (not spec.gated), formats]
        case LatentAttentionSpec():
            words = [f"{spec.num_heads} heads on a latent of {spec.latent_dim}+{spec.rotary_dim}"]
        case AttentionSpec(cache=cache):
            heads = f"{spec.num_heads} heads of {cache.head_dim}, {cache.num_kv_heads} KV"
            reach = f", {'chunks of' if cache.is_chunked else 'window'} {cache.window}"
            words = [heads + reach * bool(cache.window) + ", sinks" * spec.has_sinks]
        case OpaqueSpec():
            words = [spec.name]
        case _:
            words = []
    return " ".join(filter(None, words))


def _counted(kinds: Iterable[str]) -> str:
    runs = [(kind, len(list(run))) for kind, run in groupby(kinds)]
    return " ".join(kind + f"*{length}" * (length > 1) for kind, length in runs)


def _title(regions: Sequence[Region], graph: Graph) -> str:
    layers = sorted({layer for each in regions if (layer := each.nodes[0].layer) is not None})
    if len(layers) > 1:
        return f"Layers {_ranges(layers)}, each"
    if layers:
        return f"Layer {layers[0]}"
    if regions[0].nodes[0] is graph.nodes[0]:
        return "Input"
    return "Output" if regions[0].nodes[-1] is graph.nodes[-1] else "Between layers"


def _ranges(numbers: list[int]) -> str:
    pairs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in pairs]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    is_regular = len({(len(a), b[0] - a[0]) for a, b in pairwise(runs)}) == 1
    return ", ".join([*words[:2], "...", words[-1]] if is_regular and len(runs) > 4 else words)
