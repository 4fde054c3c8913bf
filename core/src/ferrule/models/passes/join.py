"""Making one matmul of several that share their input: q, k and v, a gate and an up, and so on."""

from dataclasses import replace
from itertools import accumulate, pairwise
from os.path import commonprefix

from ferrule.backend import Activation, Attend, Elementwise, Mul, Node, Split, SplitSpec, Value
from ferrule.backend.graph.editor import Editor

from ..unloaded import (
    UnloadedAttend,
    UnloadedLatentAttend,
    UnloadedLinear,
    UnloadedNorm,
    UnloadedRecurrent,
    UnloadedRotary,
)


def join_matmuls(editor: Editor) -> None:
    for node in list(editor.nodes):
        if node.is_a(Attend, UnloadedAttend):
            join_heads(editor, node)
        elif node.is_a(UnloadedLatentAttend):
            query, _, latent, *_ = node.inputs
            for value in (latent, query):
                _join_siblings(editor, _matmul_behind(editor, value))
        elif node.is_a(Mul):
            _join_gate(editor, node)
        elif node.is_a(UnloadedRecurrent):
            _join_siblings(editor, editor.producer(node.inputs[0]))


def join_heads(editor: Editor, attend: Node) -> None:
    _join_and_split(editor, _joinable(*(_matmul_behind(editor, x) for x in attend.inputs[:3])))


def _matmul_behind(editor: Editor, value: Value) -> Node | None:
    node = _private_producer(editor, value)
    while node and node.is_a(UnloadedRotary, UnloadedNorm, Elementwise, Mul, Split):
        node = _private_producer(editor, node.inputs[0])
    return node


def _join_siblings(editor: Editor, source: Node | None) -> None:
    """A matmul that leads to a mixer, and all that share its input, such as those of the gates."""
    if source and source.is_a(UnloadedLinear):
        siblings = [node for node in editor.readers(source.inputs[0]) if node.is_a(UnloadedLinear)]
        _join_and_split(editor, _joinable(*siblings))


def _join_and_split(editor: Editor, parts: list[Node]) -> None:
    if len(parts) > 1:
        whole, outputs = _joined(parts), tuple(part.output for part in parts)
        columns = tuple(pairwise(accumulate((value.width for value in outputs), initial=0)))
        split = Node(Split(SplitSpec(columns=columns)), whole.outputs, outputs, layer=whole.layer)
        editor.replace(parts, [whole, split], at=min(parts, key=editor.nodes.index))


def _join_gate(editor: Editor, multiply: Node) -> None:
    for activated, up in (multiply.inputs, multiply.inputs[::-1]):
        activation = _private_producer(editor, activated)
        if not activation or not activation.is_a(Activation) or activated.width != up.width:
            continue
        gate = _private_producer(editor, activation.inputs[0])
        if not activation.op.spec.gated and (
            parts := _joinable(gate, _private_producer(editor, up))
        ):
            whole, op = _joined(parts), Activation(replace(activation.op.spec, gated=True))
            gated = Node(op, whole.outputs, multiply.outputs, layer=multiply.layer)
            editor.replace([*parts, activation, multiply], [whole, gated])
            return


def _private_producer(editor: Editor, value: Value) -> Node | None:
    return editor.producer(value) if editor.sole_reader(value) else None


def _joinable(*nodes: Node | None) -> list[Node]:
    parts = [node for node in nodes if node and node.is_a(UnloadedLinear)]

    def kind(part: Node) -> object:
        (matrix, *_), role = part.op.matrices, part.op.role
        return (
            part.inputs,
            part.layer,
            role,
            matrix.has_bias,
            matrix.format == "fp8",
            matrix.order_key,
        )

    return parts if len(set(parts)) == len(nodes) and len(set(map(kind, parts))) == 1 else []


def _joined(parts: list[Node]) -> Node:
    first, names = parts[0], list(dict.fromkeys(part.name for part in parts))
    shared = commonprefix(names).rfind(".") + 1  # noqa: RUF071 - cut at a dot
    name = first.name[:shared] + "+".join(name[shared:] for name in names)
    op = replace(first.op, matrices=[matrix for part in parts for matrix in part.op.matrices])
    output = Value(sum(part.output.width for part in parts))
    return Node(op, first.inputs, (output,), name, first.layer)
