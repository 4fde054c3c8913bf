"""Dropping the tokens whose logits are not wanted, once they have no more to give."""

from ferrule.backend import Node, SelectRows, Value
from ferrule.backend.graph.editor import Editor


def select_rows(editor: Editor, *, early: bool) -> None:
    """After the last layer or, if `early`, after the last op that reads or writes a cache."""
    if "logits" not in editor.outputs or editor.outputs["logits"].rows == "logits":
        return
    given = {*editor.inputs.values(), *editor.state.values()}
    by_token = {editor.inputs.get(name) for name in ("batch", "token_ids")}

    def needs_all_tokens(node: Node) -> bool:
        is_in_place = node.layer is not None and not early
        return is_in_place or not by_token.isdisjoint(node.inputs) or given >= set(node.inputs)

    whole = editor.ancestors(filter(needs_all_tokens, editor.nodes))
    before = [node for node in editor.nodes if node in whole]
    after = [node for node in editor.nodes if node not in whole]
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
