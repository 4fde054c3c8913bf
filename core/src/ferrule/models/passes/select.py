"""Dropping the tokens whose logits are not wanted, once they have no more to give."""

from ferrule.backend import Node, SelectRows, Value
from ferrule.backend.graph.editor import Editor


def select_rows(editor: Editor, *, early: bool, output: str = "logits") -> None:
    """After the last layer or, if `early`, after the last op that reads a cache or a position.

    Any other output keeps its row for every token.
    """
    if output not in editor.outputs or editor.outputs[output].rows == "logits":
        return
    others = {value for name, value in editor.outputs.items() if name != output}
    by_row = ("adapter_slots", "embeddings")
    by_token = {value for name, value in editor.inputs.items() if name not in by_row}

    def needs_all_tokens(node: Node) -> bool:
        is_in_layer = node.layer is not None and not early
        return is_in_layer or not (
            by_token.isdisjoint(node.inputs) and others.isdisjoint(node.outputs)
        )

    whole = editor.ancestors(filter(needs_all_tokens, editor.nodes))
    before = [node for node in editor.nodes if node in whole]
    after = [node for node in editor.nodes if node not in whole]
    if not after:
        (last,) = [node for node in before if editor.outputs[output] in node.outputs]
        editor.append_to(last, SelectRows(), editor.input("logit_indices")).output.rows = "logits"
        return
    made = {value for node in after for value in node.outputs}
    crossing = [value for node in after for value in node.inputs if value not in made]
    selected = {value: Value(value.width, "logits") for value in crossing}

    indices, layer = editor.input("logit_indices"), after[0].layer
    editor.nodes = before + after
    editor.insert_before(
        after[0],
        *(Node(SelectRows(), (x, indices), (y,), layer=layer) for x, y in selected.items()),
    )
    for node in after:
        editor.rewire(node, inputs=[selected.get(value, value) for value in node.inputs])
    for value in made:
        value.rows = "logits"
