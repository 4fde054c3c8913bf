"""From a family and its checkpoint to the graph that one rank runs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from torch import Tensor

from ferrule._progress import Progress
from ferrule.backend import (
    Attend,
    Backend,
    Buffers,
    CacheSpec,
    Collectives,
    Graph,
    Handles,
    LatentAttend,
    Setup,
    Value,
    Work,
)
from ferrule.backend.buffers import HOST
from ferrule.backend.graph.editor import Editor
from ferrule.backend.graph.lowering import lower_graph
from ferrule.weights.checkpoint import Checkpoint, ShapesOnly, stamp_of

from .adapters import AdapterSlots
from .expert_adapters import AdaptedExpertMLP
from .family import Family, ImageEncoder
from .partition import Partition
from .passes.join import join_matmuls
from .passes.replay import keep_mixer_inputs
from .passes.routing import Routing, expose_shares
from .passes.select import select_rows
from .passes.shard import shard
from .passes.stage import keep_stage
from .recording import DrafterRecording, Recording
from .rotary import MRope, MRopeTable
from .unloaded import UnloadedRotary
from .vision.loader import TowerLoader
from .weight_loader import Place, WeightLoader


class Model(NamedTuple):
    """One rank's part of a model.

    Attributes:
        caches: One for each of the first of `Graph.state`.
        state_shapes: Of one slot, in each of the others.
        vocabulary: The ids whose logits the graph gives.
        rope_switch: The length past which a sequence takes other angles, if one can get there.
        key: The graph's, from before it was lowered.
        places, stamp: Where its weights went, and which files they came from, for updates.
        side_graphs: For drafting, by name. They share the first one's weights and state.
        draft_token_ids: On the host: those of a drafter's logits, if it lacks some.
        max_replay_len: As in `WorkerInfo`, and so the same in every stage.
    """

    graph: Graph
    image_encoder: ImageEncoder | None
    caches: Sequence[CacheSpec]
    vocabulary: range
    rope_switch: int | None
    adapters: AdapterSlots | None
    key: Hashable
    state_shapes: Sequence[tuple[int, ...]] = ()
    mrope: MRopeTable | None = None
    places: Sequence[Place] = ()
    stamp: Hashable = None
    image_token_id: int | None = None
    routing: Routing | None = None
    side_graphs: Mapping[str, Graph] = {}
    draft_token_ids: Tensor | None = None
    max_replay_len: int = 0

    def lowered(self, backend: Backend, setup: Setup) -> "Model":
        """It takes this one apart."""
        lower = partial(lower_graph, lower=lambda part: backend.lower(part, setup))
        side_graphs = {name: lower(graph) for name, graph in self.side_graphs.items()}
        return self._replace(graph=lower(self.graph), side_graphs=side_graphs)


def load_model(
    family: Family,
    checkpoint: Checkpoint,
    backend: Backend,
    setup: Setup,
    collectives: Collectives | None = None,
    show_progress: bool = False,
    *,
    loader: Callable[..., WeightLoader] = WeightLoader,
    adapters: AdapterSlots | None = None,
    free_bytes: Callable[[], int] | None = None,
) -> Model:
    """Record the whole model, rewrite it for this rank, and only then read weights.

    `free_bytes` is asked only if quantised weights must grow.
    """
    family.check_setup(setup)
    recording = family.record_with_drafter(checkpoint, setup.dtype)
    partition = Partition(recording, setup.options.placement)
    weights = loader(backend, setup, partition, collectives)
    if isinstance(checkpoint, ShapesOnly):
        weights.convert.imitated = family.scheme
    encoder = None
    if partition.placement.stage == 0:  # the others would leave the encoder's tensors
        if family.takes_images:
            encoder = _load_encoder(family, checkpoint, weights)
        checkpoint.check_all_taken(but=family.leftovers)

    editor = Editor(recording.graph())
    recording.nodes.clear()  # a file's pages go back only when no view of them is left
    editor.drop_unread()
    if setup.options.num_adapter_slots:
        adapters = adapters or AdapterSlots(setup, editor.nodes)
    rope_switch = use_rope_switch(editor, weights.num_positions)
    mrope = weights.mrope_table(family.mrope) if family.mrope else None
    _use_mrope(editor, family.mrope)
    shard(editor, weights)
    editor = Editor(keep_stage(editor.graph(), partition))
    join_matmuls(editor)
    _share_caches(editor, recording, partition)
    drafter = recording.drafter
    drafting = _drafter_editors(drafter, family, recording, weights) if drafter else {}
    if free_bytes:
        ops = (node.op for each in (editor, *drafting.values()) for node in each.nodes)
        weights.check_room(family.config.name, ops, free_bytes)
    side_graphs = _load_drafter(drafting, weights, backend) if drafter else {}
    load_weights(editor, weights, adapters, show_progress)
    routing = expose_shares(editor, family.config.name) if setup.options.routed_experts else None
    select_rows(editor, early=backend.selects_rows_early and not routing)
    shapes = [editor.readers(states)[0].op.spec.state_shape for states in partition.states]
    if (drafts := family.config.choices.drafting) and shapes:
        side_graphs["undrafted"] = _forked(editor)
        side_graphs["replay"] = keep_mixer_inputs(editor)
    graph = editor.graph()
    return Model(
        graph=graph,
        image_encoder=encoder,
        caches=partition.caches.tensors,
        vocabulary=partition.vocabulary,
        rope_switch=rope_switch,
        adapters=adapters,
        key=(*cast(tuple[Hashable, ...], graph.key), *(x.key for x in side_graphs.values())),
        state_shapes=shapes,
        mrope=mrope,
        places=weights.places,
        stamp=stamp_of(checkpoint),
        image_token_id=family.image_token_id,
        routing=routing,
        side_graphs=side_graphs,
        draft_token_ids=drafter.token_ids if drafter else None,
        max_replay_len=drafts.max_tokens + 1 if drafts else 0,
    )


def _drafter_editors(
    drafter: DrafterRecording, family: Family, recording: Recording, weights: WeightLoader
) -> dict[str, Editor]:
    """Its two graphs, after the passes that the model's goes through. It takes no adapters."""
    editors = {"drafter": Editor(drafter.body), "draft_head": Editor(drafter.head)}
    for editor in editors.values():
        use_rope_switch(editor, weights.num_positions)
        _use_mrope(editor, family.mrope)
        shard(editor, weights)
        join_matmuls(editor)
        _share_caches(editor, recording, weights.partition)
    return editors


def _load_drafter(
    editors: Mapping[str, Editor], weights: WeightLoader, backend: Backend
) -> dict[str, Graph]:
    for editor in editors.values():
        _load_ops(editor, weights, None, show_progress=False)
    cache_writes = _cache_writes(Editor(_forked(editors["drafter"])))
    for editor in editors.values():
        (output,) = editor.outputs
        select_rows(editor, early=backend.selects_rows_early, output=output)
    return {name: each.graph() for name, each in editors.items()} | {"drafter_cache": cache_writes}


def _cache_writes(editor: Editor) -> Graph:
    """It ends with the last attention."""
    *_, last = (node for node in editor.nodes if node.is_a(Attend, LatentAttend))
    editor.outputs = {"stored": last.output}
    editor.drop_unread()
    return editor.graph()


def _forked(editor: Editor) -> Graph:
    """The same ops and values, in nodes of its own."""
    return editor.graph().with_nodes(map(copy, editor.nodes))


def _load_encoder(family: Family, checkpoint: Checkpoint, weights: WeightLoader) -> ImageEncoder:
    try:
        return family.build_image_encoder(TowerLoader(checkpoint, _tower_weights(weights)))
    except ValueError as error:  # fine-tunes often leave the tower out
        raise ValueError(f"{error}. With language_model_only it would take only text") from error


def _tower_weights(weights: WeightLoader) -> WeightLoader:
    """An image encoder is PyTorch, so beside `Handles` it runs its references on the host."""
    if not isinstance(weights.setup.buffers, Handles):
        return weights
    on_host = replace(weights.setup, buffers=Buffers(HOST))
    return WeightLoader(Backend(on_host.options), on_host, weights.partition, None)


def use_rope_switch(editor: Editor, num_positions: int) -> int | None:
    switches = set()
    for node in editor.nodes:
        if node.is_a(UnloadedRotary) and (switch := node.op.angles.switch_within(num_positions)):
            editor.rewire(node, inputs=(node.inputs[0], editor.input("rotary_rows")))
            switches.add(switch)
    if len(switches) > 1:
        raise ValueError(f"the model's layers change their angles at lengths {sorted(switches)}")
    return switches.pop() if switches else None


def _use_mrope(editor: Editor, angles: MRope | None) -> None:
    for node in editor.nodes:
        if node.is_a(UnloadedRotary) and node.op.angles is angles:
            editor.rewire(node, inputs=(node.inputs[0], editor.input("rotary_rows")))


def _share_caches(editor: Editor, recording: Recording, partition: Partition) -> None:
    """Layers of different cache groups use one tensor, in different blocks."""
    state = [Value() for _ in partition.caches.tensors]
    editor.state = {f"cache.{index}": value for index, value in enumerate(state)}
    editor.state |= {f"state.{index}": states for index, states in enumerate(partition.states)}
    recorded = list(recording.caches)
    for place, (index, group) in partition.caches.indices.items():
        own = recorded[place]
        for node in editor.readers(own):
            editor.rewire(node, inputs=[state[index] if x is own else x for x in node.inputs])
            node.op.spec = replace(node.op.spec, group=group)


def load_weights(
    editor: Editor, weights: WeightLoader, adapters: AdapterSlots | None, show_progress: bool
) -> None:
    _load_ops(editor, weights, adapters, show_progress)
    weights.convert.report()


def _load_ops(
    editor: Editor, weights: WeightLoader, adapters: AdapterSlots | None, show_progress: bool
) -> None:
    editor.weights = weights.buffers
    for node in Progress(list(editor.nodes), "Loading ops", unit="op", disable=not show_progress):
        if adapters and (adapt := adapters.adapt(node)):
            editor.append_to(node, adapt, node.inputs[0], editor.input("adapter_slots"))
            weights.name(f"{node.name}.lora_down", adapt.down)
            weights.name(f"{node.name}.lora_up", adapt.up)
        slots = adapters.adapt_experts(node) if adapters else None
        node.op = weights.load(node.op, node.name)
        if slots:
            node.op = AdaptedExpertMLP(node.op, slots)
            editor.rewire(node, inputs=(*node.inputs, editor.input("adapter_slots")))
            for name, buffer in slots._asdict().items():
                weights.name(f"{node.name}.lora_{name}", buffer)
        node.work = (Work.of(node.op, node.name),)
