"""Adding ranks' partial sums before they cross the ranks, as of shared and routed experts."""

from ferrule.backend import Add, AllReduce, Elementwise, Mul, Node, Value
from ferrule.backend.graph.editor import Editor


def merge_sums(editor: Editor) -> None:
    for add in [node for node in editor.nodes if node.is_a(Add)]:
        first, second = (_sum_behind(editor, value) for value in add.inputs)
        if not first or not second or first is second:
            continue
        for node in (first, second):
            (reader,), (partial,) = editor.readers(node.output), node.inputs
            editor.rewire(
                reader, inputs=[partial if x is node.output else x for x in reader.inputs]
            )
        editor.replace([first, second], [])
        editor.append_to(add, first.op)


def _sum_behind(editor: Editor, value: Value) -> Node | None:
    """The `AllReduce` of which `value` is a multiple, if nothing else reads either."""
    node = editor.producer(value) if editor.sole_reader(value) else None
    if not node or node.is_a(AllReduce):
        return node
    is_scale = node.is_a(Elementwise) and node.op.spec.function == "scale"
    is_gate = node.is_a(Mul) and node.inputs[1].width < value.width
    return _sum_behind(editor, node.inputs[0]) if is_scale or is_gate else None
