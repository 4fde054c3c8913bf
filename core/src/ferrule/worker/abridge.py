"""A graph with one layer of each kind, whose steps need the same kernels and temporaries."""

from ferrule.backend import Graph
from ferrule.backend.graph.editor import Editor


def without_repeated_layers(graph: Graph) -> Graph:
    """It takes `graph` apart. The last layer always stays."""
    editor, seen = Editor(graph), set()
    regions = [region for region in graph.regions() if region.nodes[0].layer is not None]
    for region in regions[:-1]:
        # An earlier layer may have gone, so its inputs are read afresh.
        reads = (value for node in region.nodes for value in node.inputs)
        made = {value for node in region.nodes for value in node.outputs}
        sources = list(dict.fromkeys(x for x in reads if x.width and x not in made))
        is_a_loop = [x.width for x in sources] == [x.width for x in region.outputs]
        if region.key in seen and is_a_loop:
            editor.replace(region.nodes, [])
            for source, output in zip(sources, region.outputs, strict=True):
                for node in editor.readers(output):
                    editor.rewire(node, inputs=[source if x is output else x for x in node.inputs])
        seen.add(region.key)
    return editor.graph()
