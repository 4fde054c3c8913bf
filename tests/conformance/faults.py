"""Faults to plant in a backend, each with the check that must find it."""

import itertools
from copy import copy
from dataclasses import replace

import numpy as np
import torch

from ferrule.backend import (
    BLOCK_FORMATS,
    Activation,
    Add,
    Attention,
    Buffers,
    CausalConv,
    Elementwise,
    Embedding,
    ExpertMLP,
    GatedDelta,
    Linear,
    Mul,
    Norm,
    Overlay,
    Rotary,
    Route,
    Sampler,
    SSMScan,
    Value,
    Weight,
)
from ferrule.conformance import CHECKS
from ferrule_static.backend import StaticBackend
from ferrule_static.graphs import StrictGraphs

BY_NAME = {check.name: check for check in CHECKS}


def with_cache_spec(**fields):
    def attend(attend, self, query, key, value, cache, spec, batch):
        spec = replace(spec, cache=replace(spec.cache, **fields))
        return attend(self, query, key, value, cache, spec, batch)

    return attend


def with_sinks(change):
    return lambda attend, *args: attend(*args[:-1], change(args[-1], spec=args[5]))


def reads_values_from_the_end(attend, self, query, key, value, cache, spec, batch):
    """The scores stay right, as the queries' channels move with the keys'."""
    shift = spec.cache.latent_dim - spec.head_dim
    heads = query.unflatten(1, (-1, spec.head_dim)).roll(shift, 2).flatten(1)
    return attend(self, heads, key.roll(shift, 1), value, cache, spec, batch)


def with_sampling(**changes):
    def sample(sample, self, logits, sampling):
        fields = {name: change(getattr(sampling, name)) for name, change in changes.items()}
        return sample(self, logits, replace(sampling, **fields))

    return sample


def sees_one_token_ahead(attend, *args):
    *args, batch = args
    return attend(*args, replace(batch, positions=batch.positions + 1))


def pads_into_block_one(plan, self, layout):
    arrays = plan(self, layout)
    arrays["slots"][:, len(layout.positions) :] = layout.block_size
    return arrays


def masks_only_scores(attend, self, query, key, value, cache, spec, batch):
    output = attend(self, query, key, value, cache, spec, batch)
    blocks = cache.unflatten(0, (-1, self.setup.block_size))
    return output + 0 * blocks.index_select(0, batch.plan["tile_blocks"][0, 0, :1]).sum()


def reads_the_first_group(plan, self, layout):
    arrays = plan(self, layout)
    arrays["tile_blocks"][1:] = arrays["tile_blocks"][0]
    return arrays


def reads_the_highest_bit_first(set_masks, self, rows, masks):
    set_masks(self, rows, np.packbits(np.unpackbits(masks, axis=1), axis=1, bitorder="little"))


def masks_over_the_old_bias(set_masks, self, rows, masks):
    old = self.bias[rows]
    set_masks(self, rows, masks)
    self.bias[rows] += old


def ranks_from_zero(sample, *args):
    samples = sample(*args)
    return samples._replace(ranks=samples.ranks - 1)


def replays_stale_inputs(compile, self, step, bucket, example):
    program, length = compile(self, step, bucket, example), bucket.num_tokens

    def replay(packed):
        packed[:length] = example[:length]  # the token ids
        return program(packed)

    return replay


def fails_on_the_largest(compile, self, step, bucket, example):
    if bucket.num_tokens == self.setup.limits.max_num_tokens:
        raise RuntimeError("out of registers")
    return compile(self, step, bucket, example)


def drops_norm_biases(_, self, module, setup):
    return Norm(module.spec, module.weight) if isinstance(module, Norm) else module


def rounds_by_batch_size(forward, self, x, y):
    return forward(self, x, y) * (1 + 2**-20 * (len(x) == 1))


TICKS = itertools.count()
# What is wrapped, the wrapper, the check that must fail, and what its message must say.
FAULTS = {
    "write-is-lost": (
        (Buffers, "write", lambda write, self, buffer, *args: write(self, buffer.clone(), *args)),
        ("buffers/float16", r"with rows \[4, 1\] written"),
    ),
    "mask-off-by-one": (
        (Attention, "attend", sees_one_token_ahead),
        ("attention/ragged/bfloat16", r"off by .* at position 0 \(block 0, offset 0\)"),
    ),
    "write-into-padding": (
        (Attention, "plan", pads_into_block_one),
        ("attention/padding/bfloat16", "(?s)NaN.*only to the spare block"),
    ),
    "nan-leaks": (
        (Attention, "attend", masks_only_scores),
        ("attention/unread-slots/float16", "(?s)NaN.*mask their values"),
    ),
    "window-ignored": (
        (Attention, "attend", with_cache_spec(window=None)),
        ("attention/window", "position 21 .* as if the window is ignored"),
    ),
    "window-off-by-one": (
        (Attention, "attend", with_cache_spec(window=22)),
        ("attention/window", "one token too long"),
    ),
    "soft-cap-ignored": (
        (Attention, "attend", with_cache_spec(soft_cap=None)),
        ("attention/soft-cap", "soft cap is ignored"),
    ),
    "chunks-slide": (
        (Attention, "attend", with_cache_spec(is_chunked=False)),
        ("attention/chunks", "position 24 .* as if the chunks slide"),
    ),
    "horizons-ignored": (
        (Attention, "attend", with_cache_spec(sees_ahead=False)),
        ("attention/horizons", "position 10 .* as if the horizons are ignored"),
    ),
    "sinks-ignored": (
        (Attention, "attend_with_sinks", with_sinks(lambda sinks, spec: None)),
        ("attention/sinks", "as if the sinks are ignored"),
    ),
    "sinks-scaled": (
        (Attention, "attend_with_sinks", with_sinks(lambda sinks, spec: sinks * spec.scale)),
        ("attention/sinks", "as if the sinks are scaled"),
    ),
    "latent-misplaced": (
        (Attention, "attend", reads_values_from_the_end),
        ("attention/latent", "(?s)position 0 .*latent_dim=64"),
    ),
    "latent-stored-twice": (
        (Attention, "bytes_per_block", lambda size, *args: 2 * size(*args)),
        ("attention/latent-cache", "takes 5120 bytes, and its latents need only 2560"),
    ),
    "wrong-group": (
        (Attention, "plan", reads_the_first_group),
        ("attention/two-groups", "layer 1, group 1"),
    ),
    "wrong-block-bytes": (
        (Attention, "bytes_per_block", lambda size, *args: size(*args) // 2),
        ("attention/bytes-per-block/float32", "says 8192, but a block takes 16384"),
    ),
    "cache-not-zeroed": (
        (Attention, "allocate", lambda allocate, *args: allocate(*args) + 1),
        ("attention/bytes-per-block/float32", "not zero-filled"),
    ),
    "attend-alone-is-wrong": (
        (Attention, "attend", sees_one_token_ahead),
        ("attention/unfused", "`Attention.attend` is right by itself"),
    ),
    "top-k-off-by-one": (
        (Sampler, "sample", with_sampling(top_k=lambda k: k + (k > 0))),
        ("sampler/top-k", "(?s)the rule gives.*top_k"),
    ),
    "top-p-too-wide": (
        (Sampler, "sample", with_sampling(top_p=lambda p: (p + 0.03).clamp(max=1))),
        ("sampler/top-p", "(?s)the rule gives.*top_p"),
    ),
    "half-a-key": (
        (Sampler, "sample", with_sampling(key1=torch.zeros_like)),
        ("sampler/distribution", "counts of"),
    ),
    "stale-bias": (
        (Sampler, "sample", with_sampling(has_bias=torch.ones_like)),
        ("sampler/stale-state", "last tenant"),
    ),
    "mask-bits-reversed": (
        (Sampler, "set_masks", reads_the_highest_bit_first),
        ("sampler/masks", "(?s)the rule gives.*`set_masks`.*lowest first"),
    ),
    "mask-over-old-bias": (
        (Sampler, "set_masks", masks_over_the_old_bias),
        ("sampler/masks", "(?s)the rule gives.*`set_masks` replaces"),
    ),
    "draws-not-counted": (
        (Sampler, "sample", with_sampling(has_penalties=torch.zeros_like)),
        ("sampler/penalties", "each draw joins the output"),
    ),
    "nan-hidden": (
        (Sampler, "sample", lambda sample, self, x, s: sample(self, x.nan_to_num(), s)),
        ("sampler/unsound-rows", "the rule gives NO_TOKEN"),
    ),
    "last-draw-forgotten": (
        (Sampler, "resolve", lambda _, self, ids: ids.clamp(min=0)),
        ("sampler/resolve", "that row's last draw"),
    ),
    "ranks-from-zero": ((Sampler, "sample", ranks_from_zero), ("sampler/logprobs", "rank")),
    "stale-graph-inputs": (
        (StrictGraphs, "compile", replays_stale_inputs),
        ("model/llama/bfloat16/alone", "(?s)first at position 0.*stale inputs"),
    ),
    "bucket-fails": (
        (StrictGraphs, "compile", fails_on_the_largest),
        ("model/llama/float32/warm-up", "128 tokens.*out of registers"),
    ),
    "late-compilation": (
        (StrictGraphs, "num_compilations", lambda *_: next(TICKS)),
        ("model/llama/float32/warm-up", "grew by .* after warm-up"),
    ),
    "int64-everywhere": (
        (Sampler, "resolve", lambda resolve, self, ids: resolve(self, ids).long() + 0),
        ("model/llama/float32/alone", "(?s)did not start.*computes in int64"),
    ),
    "bad-lowering": (
        (StaticBackend, "lower", drops_norm_biases),
        ("model/gpt_neox/bfloat16/alone", "suspect `lower`"),
    ),
    "batch-dependent-rounding": (
        (Add, "forward", rounds_by_batch_size),
        ("deterministic/qwen2/float32/alone", r"lone prompt.*\(tolerance 0\)"),
    ),
}


def with_state_table(change):
    def forward(forward, self, *inputs):
        *inputs, table = inputs
        return forward(self, *inputs, torch.stack(change(*table.unbind(1)), dim=1))

    return forward


def with_weights(**changes):
    def forward(forward, self, *inputs):
        other = copy(self)
        vars(other).update({name: change(getattr(self, name)) for name, change in changes.items()})
        return forward(other, *inputs)

    return forward


# The op, what stands for its `forward`, the check that must fail, and what its message must say.
RECURRENT_FAULTS = {
    "state-forgotten": (
        (CausalConv, with_state_table(lambda a, b, read, write: (a, b, 0 * read - 1, write))),
        ("convolution", "token (18|19|20|36) of a prompt in chunks"),
    ),
    "taps-reversed": (
        (CausalConv, with_weights(weight=lambda weight: weight.flip(0))),
        ("short-convolution", "a prompt in chunks"),
    ),
    "used-slot-not-cleared": (
        (
            GatedDelta,
            with_state_table(lambda a, b, read, write: (a, b, read.where(read >= 0, write), write)),
        ),
        ("gated-delta", "a new sequence in a used slot"),
    ),
    "snapshot-not-read": (
        (
            GatedDelta,
            with_state_table(lambda a, b, read, write: (a, b, read.where(read < 0, write), write)),
        ),
        ("gated-delta", "(?s)a prompt in chunks.*the slot that it reads"),
    ),
    "heads-swapped": (
        (GatedDelta, with_weights(rates=lambda rates: rates.flip(0))),
        ("wide-gated-delta", "a prompt in chunks"),
    ),
    "skip-dropped": (
        (SSMScan, with_weights(skip=torch.zeros_like)),
        ("ssm-scan", "a prompt in chunks"),
    ),
    "dt-bias-dropped": (
        (SSMScan, with_weights(dt_bias=torch.zeros_like)),
        ("wide-ssm-scan", "a prompt in chunks"),
    ),
}


def forgets(kind, **fields):
    """As a kernel would that was written before these fields were."""

    def lower(self, module, setup):
        if isinstance(module, kind):
            module.spec = replace(module.spec, **fields)
        return module

    return lower


def rewrites(change):
    """`change` takes the graph and each of its nodes, which it may alter."""

    def lower(self, module, setup):
        for node in module.nodes:
            change(module, node)
        return module.with_nodes(module.nodes)

    return lower


def skips(kind, name="", *, in_layers=True):
    def change(graph, node):
        if node.is_a(kind) and name in node.name and (in_layers or node.layer is None):
            node.op = lambda x, *_: x

    return rewrites(change)


@rewrites
def rotates_by_position(graph, node):
    if node.is_a(Rotary):
        node.inputs = node.inputs[0], graph.inputs.setdefault("positions", Value())


@rewrites
def adds_to_the_last_norms_input(graph, node):
    """It takes any block for a Llama's, in which that is the residual."""
    norms = [each for each in graph.nodes[: graph.nodes.index(node)] if each.is_a(Norm)]
    if node.is_a(Add) and norms:
        node.inputs = norms[-1].inputs[0], node.inputs[1]


class NormOfEachHead(Norm):
    def forward(self, x):
        return Norm(replace(self.spec, size=64), self.weight[:64])(x)


@rewrites
def normalises_each_head(graph, node):
    if node.is_a(Norm) and node.name.endswith((".q", ".k")):
        node.op = NormOfEachHead(node.op.spec, node.op.weight)


@rewrites
def packs_a_weight_for_each_use(graph, node):
    if node.is_a(Linear) and "mlp.out" in node.name:
        node.op.weight.data.mul_(2)
        node.op = lambda x, linear=node.op: linear(x / 2)


def drops(kind, tensor):
    return rewrites(lambda graph, node: node.is_a(kind) and setattr(node.op, tensor, None))


@rewrites
def gives_every_group_the_first_gains(graph, node):
    if node.is_a(Norm) and (spec := (op := node.op).spec).num_groups > 1:
        # In the step, as `lower` cannot compute with a handle.
        op.forward = lambda x: Norm(replace(spec, num_groups=1), op.weight[: spec.size])(x)


def misreads_rows(self, module, setup):
    for name, weight in list(vars(module).items()):
        if isinstance(weight, Weight) and weight.format != "dense":
            setattr(module, name, replace(weight, data=weight.data.roll(1, 0)))
    return module


FORMATS = ("fp8", *BLOCK_FORMATS)
LOWERINGS = {
    "head-norms": skips(Norm, "norm.q"),
    "norms-across-heads": normalises_each_head,
    "long-rotary": rotates_by_position,
    "output-gate": skips(Mul),
    "norms-around": skips(Norm, "after"),
    "norms-after": adds_to_the_last_norms_input,
    "parallel": adds_to_the_last_norms_input,
    "parallel-with-one-norm": adds_to_the_last_norms_input,
    "gated-group-norm": gives_every_group_the_first_gains,
    "scaled-branches": skips(Elementwise),
    "shared-mlp": packs_a_weight_for_each_use,
    "relu": forgets(Activation, activation="silu"),
    "embedding-scale": forgets(Embedding, scale=1.0),
    "learned-positions": skips(Add, in_layers=False),
    "given-embeddings": skips(Overlay),
    "logits-cap": skips(Elementwise),
    "experts/softmax": forgets(Route, routing="normalised"),
    "experts/normalised": forgets(Route, routing="softmax"),
    "experts/sparse-mixer": forgets(Route, routing="normalised"),
    "experts/sigmoid-with-a-bias": drops(Route, "bias"),
    "experts/sigmoid-in-groups": forgets(Route, num_groups=1, num_active_groups=1),
    "experts/scaled-shares": drops(Route, "scales"),
    "experts/biases": drops(ExpertMLP, "down_bias"),
    "experts/ungated": forgets(ExpertMLP, activation="relu"),
    "experts/limit": forgets(ExpertMLP, limit=None),
    "experts/alpha": forgets(ExpertMLP, alpha=1.0),
    "experts/up-offset": forgets(ExpertMLP, up_offset=0.0),
    "experts/scaled-inputs": forgets(ExpertMLP, scales_input=False),
    "experts/beside-an-mlp": adds_to_the_last_norms_input,
    "experts/beside-a-gated-mlp": forgets(Activation, activation="silu"),
    **{f"{part}/{name}": misreads_rows for part in ("format", "experts") for name in FORMATS},
}
