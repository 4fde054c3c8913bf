"""The mistakes in a package's family that would otherwise fail obscurely, or answer wrongly."""

from .family import Family
from .unloaded import UnloadedNorm


def validate_family(family: Family) -> None:
    """It needs no weights."""
    if problem := _problem(family):
        kind = type(family)
        raise ValueError(f"the family {kind.__module__}:{kind.__name__} {problem}")


def _problem(family: Family) -> str | None:
    if not hasattr(family, "scheme"):
        return "must call super().__init__(config)"
    for name in ("spec", "max_positions"):
        if not hasattr(family, name):
            return f"must set self.{name} in __init__"
    outline = family.outline
    if not outline.attention:
        return "has no attention; call Loader.attend, in a loop over Loader.layers"
    if (width := outline.vocab_size) != family.spec.vocab_size:
        return f"returns {width} channels, not {family.spec.vocab_size} logits; call Loader.head"
    read = {outline.logits, *(value for node in outline.nodes for value in node.inputs)}
    for node in outline.nodes:
        if read.isdisjoint(node.outputs):
            what = node.name or type(node.op).__name__.removeprefix("Unloaded")
            where = "" if node.layer is None else f" in layer {node.layer}"
            return f"never uses the result of {what}{where}; no op works in place, so assign it"
        if node.is_a(UnloadedNorm) and (kind := node.op.spec.kind) not in ("rms", "layer"):
            return f"gives {node.name} kind={kind!r}, which must be 'rms' or 'layer'"
    return None
