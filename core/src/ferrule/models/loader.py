"""The ops with weights, as a family's `forward` calls them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ferrule.backend import (
    Attend,
    AttentionSpec,
    CausalConv,
    CausalConvSpec,
    ExpertMLPSpec,
    GatedDelta,
    LatentAttentionSpec,
    Norm,
    NormSpec,
    Overlay,
    Route,
    RouteSpec,
    ScanSpec,
    SSMScan,
    Value,
)
from ferrule.backend.ops.pointwise import ActivationName
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.stored import Matrix

from .reader import Reader
from .recording import AttentionUse, Recording, StateUse
from .traced import Traced, error_at_line
from .unloaded import (
    Angles,
    Role,
    UnloadedAttend,
    UnloadedEmbedding,
    UnloadedExperts,
    UnloadedGain,
    UnloadedLatentAttend,
    UnloadedLinear,
    UnloadedNorm,
    UnloadedRecurrent,
    UnloadedRotary,
    UnloadedRoute,
)


class Loader(Reader):
    """Records ops on a checkpoint's tensors. They are whole: the core shards the graph later.

    Attributes:
        dtype: The model's.
        index: Of the layer, in a loader that `layers` gave.
    """

    index: int

    def __init__(
        self, recording: Recording, checkpoint: Checkpoint, dtype: torch.dtype, *, has_windows: bool
    ) -> None:
        super().__init__(checkpoint)
        self.recording, self.dtype, self._has_windows = recording, dtype, has_windows

    @property
    def positions(self) -> Traced:
        return Traced(self.recording, self.recording.input("positions"))

    def layers(self, name: str, count: int) -> Iterator["Loader"]:
        """A loader for each of `name.0`, `name.1` and so on. A pipeline cuts between them."""
        recording = self.recording
        for index in range(count):
            layer = self.at(f"{name}.{index}")
            layer.index, recording.layer = index, recording.num_layers
            recording.num_layers += 1
            yield layer
        recording.layer = None

    def embed(self, ids: Traced, table: Matrix, scale: float = 1.0) -> Traced:
        """The row of `table` for each of the token ids or of `positions`."""
        if ids.width:
            raise error_at_line("only token ids and positions can be looked up in a table")
        is_by_token = ids.value is self.recording.input("token_ids")
        op = UnloadedEmbedding(table, "vocabulary" if is_by_token else "exact", scale)
        return ids.apply(op, width=table.width, name=table.name)

    def overlay_images(self, x: Traced) -> Traced:
        """`x`, with the image encoder's rows for the tokens of images."""
        rows = self.recording.input("embeddings", x.width)
        return x.apply(Overlay(), rows, self.recording.input("is_embedded"))

    def linear(
        self, x: Traced, name: str, num_rows: int, *, bias: bool = False, role: Role = "layer"
    ) -> Traced:
        return self.matmul(x, self.matrix(name, num_rows, x.width, bias=bias), role=role)

    def matmul(self, x: Traced, matrix: Matrix, *, role: Role = "layer") -> Traced:
        """As `linear`, for a matrix that is stored transposed, or is part of a fused one."""
        if x.width != matrix.width:
            raise error_at_line(f"{matrix.name} takes {matrix.width} channels, not {x.width}")
        return x.apply(UnloadedLinear([matrix], role), width=matrix.num_rows, name=matrix.name)

    def head(
        self, x: Traced, name: str, embedding: Matrix, *, tied: bool, bias: bool = False
    ) -> Traced:
        """A head that the checkpoint holds is used even if the config ties it, as it may differ."""
        size, whole = embedding.num_rows, self.prefix + name
        if tied and x.width != embedding.width:
            raise error_at_line(f"a tied head takes {embedding.width} channels, not {x.width}")
        if tied and f"{name}.weight" not in self:
            offsets = self.stored(f"{name}.bias", size) if bias else None
            op = UnloadedLinear([embedding.with_bias(offsets)], "vocabulary", alias=whole)
        else:
            matrix = self.matrix(name, size, x.width, bias=bias)
            op = UnloadedLinear([matrix], "vocabulary", tied_to=embedding if tied else None)
        return x.apply(op, width=size, name=whole)

    def norm(
        self, name: str, spec: NormSpec, *, offset: float = 0.0, bias: bool | None = None
    ) -> Norm:
        """A norm to call, whose gain is the stored one plus `offset`. A layer norm has a bias."""
        has_bias = spec.kind == "layer" if bias is None else bias
        gain = self.stored(f"{name}.weight", spec.size)
        shift = self.stored(f"{name}.bias", spec.size) if has_bias else None
        return UnloadedNorm(spec, gain, shift, offset=offset, name=self.prefix + name)

    def norm_of(self, name: str, spec: NormSpec, gain: Tensor) -> Norm:
        """A norm to call, whose `gain` the family has made of stored tensors."""
        return UnloadedNorm(spec, gain, None, offset=0.0, name=self.prefix + name)

    def plain_norm(self, x: Traced, spec: NormSpec) -> Traced:
        """A norm that has no weights."""
        return UnloadedNorm(spec, torch.ones(spec.size), None, offset=0.0, name="norm")(x)

    def norm_groups(self, x: Traced, name: str, spec: NormSpec) -> Traced:
        """Normalise each run of `spec.size` channels, with a gain for every channel of `x`."""
        gain = self.stored(f"{name}.weight", x.width)
        return self.norm_of(name, replace(spec, num_groups=x.width // spec.size), gain)(x)

    def gain(self, x: Traced, name: str, size: int) -> Traced:
        """`x` times the tensor `name`, whose `size` is that of a row, or 1."""
        if size not in (1, x.width):
            raise error_at_line(f"{size} factors do not match {x.width} channels")
        return x.apply(UnloadedGain(self.stored(name, size)), name=self.prefix + name)

    def rotate(self, heads: Traced, angles: Angles) -> Traced:
        if heads.width % (head_dim := angles.spec.head_dim):
            raise error_at_line(f"{heads.width} channels are not whole heads of {head_dim}")
        return heads.apply(UnloadedRotary(angles), self.positions)

    def attend(
        self,
        query: Traced,
        key: Traced,
        value: Traced,
        spec: AttentionSpec,
        *,
        sinks: str | None = None,
        cache_of: int | None = None,
    ) -> Traced:
        """`sinks` names the tensor that `Attend.sinks` is.

        With `cache_of`, the keys and values must be those of the layer with that index, and the two
        share a cache. Both store them, so a pipeline may part the layers.
        """
        head_dim, num_kv_heads = spec.cache.head_dim, spec.cache.num_kv_heads
        widths = [count * head_dim for count in (spec.num_heads, num_kv_heads, num_kv_heads)]
        if (given := [x.width for x in (query, key, value)]) != widths:
            raise error_at_line(f"attention with {spec} takes widths of {widths}, not {given}")
        spec, _, cache = self.add_cache(replace(spec, has_sinks=sinks is not None), cache_of)
        inputs = key, value, cache, self.recording.input("batch")
        if sinks is None:
            return query.apply(Attend(spec), *inputs)
        op = UnloadedAttend(spec, self.stored(sinks, spec.num_heads))
        return query.apply(op, *inputs, name=self.prefix + sinks)

    def attend_latent(
        self,
        query: Traced,
        rotary_query: Traced,
        latent: Traced,
        rotary_key: Traced,
        name: str,
        spec: LatentAttentionSpec,
    ) -> Traced:
        """`LatentAttend`. The matrix `name` makes each head's key, and then its value."""
        if not spec.only_uses("num_heads", "scale", "cache", "key_dim", "value_dim") or not (
            spec.cache.only_uses("head_dim", "latent_dim", num_kv_heads=[1])
        ):
            raise error_at_line(f"latent attention has one KV head and no options, unlike {spec}")
        inputs, count = (query, rotary_query, latent, rotary_key), spec.num_heads
        widths = [count * spec.key_dim, count * spec.rotary_dim, spec.latent_dim, spec.rotary_dim]
        if (given := [x.width for x in inputs]) != widths:
            raise error_at_line(f"attention with {spec} takes widths of {widths}, not {given}")
        up = self.matrix(name, count * (spec.key_dim + spec.value_dim), spec.latent_dim)
        others = *inputs[1:], self.add_cache(spec).cache, self.recording.input("batch")
        op = UnloadedLatentAttend(spec, up)
        return query.apply(op, *others, width=count * spec.value_dim, name=up.name)

    def add_cache(self, spec: AttentionSpec, cache_of: int | None = None) -> AttentionUse:
        """With `disable_sliding_window`, the context ends where a token would first leave one."""
        recording = self.recording
        if recording.layer is None:
            raise error_at_line("attention must be inside a loop over `Loader.layers`")
        if (window := spec.cache.window) and not self._has_windows:
            recording.max_positions = min(window, recording.max_positions or window)
            spec = replace(spec, cache=replace(spec.cache, window=None))
        if not spec.cache.window:
            spec = replace(spec, cache=replace(spec.cache, is_chunked=False))
        cache = Value()
        if cache_of is not None:
            owners = [use for use in recording.attention if use.layer == cache_of]
            if [use.spec.cache for use in owners] != [spec.cache]:
                raise error_at_line(f"layer {cache_of} has not one cache of {spec.cache} to share")
            cache = owners[0].cache
        recording.attention.append(AttentionUse(spec, recording.layer, cache))
        return recording.attention[-1]

    def convolve(
        self,
        x: Traced,
        name: str,
        kernel_size: int,
        *,
        bias: bool = False,
        activation: ActivationName | None = None,
    ) -> Traced:
        """A causal convolution of each channel, stored as a `torch.nn.Conv1d` stores it."""
        if kernel_size < 2:
            raise error_at_line(f"a convolution spans at least 2 tokens, not {kernel_size}")
        spec = CausalConvSpec(num_channels=x.width, kernel_size=kernel_size, activation=activation)
        tensors = {"weight": self.stored(f"{name}.weight", x.width, 1, kernel_size)[:, 0].T}
        if bias:
            tensors["bias"] = self.stored(f"{name}.bias", x.width)
        op = UnloadedRecurrent(CausalConv, spec, tensors)
        return x.apply(op, *self._add_state(), name=self.prefix + name)

    def gated_delta(self, qkv: Traced, dt: Traced, beta: Traced, spec: ScanSpec) -> Traced:
        """`GatedDelta`, with the tensors `A_log` and `dt_bias`."""
        return self._scan(UnloadedRecurrent(GatedDelta, spec, self._decay(spec)), qkv, dt, beta)

    def ssm_scan(self, xbc: Traced, dt: Traced, spec: ScanSpec) -> Traced:
        """`SSMScan`, with the tensors `A_log`, `dt_bias` and `D`."""
        tensors = self._decay(spec) | {"skip": self.stored("D", spec.num_heads)}
        return self._scan(UnloadedRecurrent(SSMScan, spec, tensors), xbc, dt)

    def route(
        self, scores: Traced, spec: RouteSpec, bias: str | None = None, scales: str | None = None
    ) -> Traced:
        """Each expert's share of each token. `bias` and `scales` name the tensors of `Route`."""
        size, rest = divmod(scores.width, spec.num_groups)
        if (
            rest
            or (spec.num_groups > 1 and size < 2)
            or size * spec.num_active_groups < spec.num_active
        ):
            raise error_at_line(f"{scores.width} experts cannot be routed with {spec}")
        if not (name := bias or scales):
            return scores.apply(Route(spec))
        tensors = (self.stored(each, scores.width) if each else None for each in (bias, scales))
        op = UnloadedRoute(replace(spec, has_bias=bool(bias), has_scales=bool(scales)), *tensors)
        return scores.apply(op, name=self.prefix + name)

    def experts(
        self,
        x: Traced,
        shares: Traced,
        spec: ExpertMLPSpec,
        matrices: Sequence[Sequence[Matrix]],
        name: str = "experts",
    ) -> Traced:
        """Each of `matrices` is an expert's gate if it is gated, its up and its down.

        All have a bias, or none has.
        """
        if (given := [x.width, shares.width]) != (widths := [spec.hidden_size, spec.num_experts]):
            raise error_at_line(f"experts with {spec} take widths of {widths}, not {given}")
        if counts := {len(own) for own in matrices} - {count := spec.num_up_parts + 1}:
            raise error_at_line(f"an expert with {spec} has {count} matrices, not {min(counts)}")
        ups = [matrix for own in matrices for matrix in own[:-1]]
        downs = [own[-1] for own in matrices]
        if len(has_biases := {matrix.has_bias for matrix in (*ups, *downs)}) > 1:
            raise error_at_line("either all of the experts' matrices have a bias, or none has")
        op = UnloadedExperts(replace(spec, has_bias=any(has_biases)), ups, downs)
        return x.apply(op, shares, name=self.prefix + name)

    def _decay(self, spec: ScanSpec) -> dict[str, Tensor]:
        log_rates, dt_bias = (self.stored(name, spec.num_heads) for name in ("A_log", "dt_bias"))
        return {"rates": -log_rates.float().exp(), "dt_bias": dt_bias}

    def _scan(self, op: UnloadedRecurrent, x: Traced, *gates: Traced) -> Traced:
        spec = op.spec
        assert isinstance(spec, ScanSpec)
        if spec.num_heads % spec.num_key_heads:
            raise error_at_line(f"{spec.num_heads} heads cannot share {spec.num_key_heads} keys")
        widths = [2 * spec.key_width + spec.value_width, *[spec.num_heads] * len(gates)]
        if (given := [each.width for each in (x, *gates)]) != widths:
            raise error_at_line(f"a scan with {spec} takes widths of {widths}, not {given}")
        state = self._add_state()
        return x.apply(op, *gates, *state, width=spec.value_width, name=self.prefix.rstrip("."))

    def _add_state(self) -> tuple[Value, Value]:
        """The last two inputs of a recurrent op."""
        recording = self.recording
        if recording.layer is None:
            raise error_at_line("a recurrent op must be inside a loop over `Loader.layers`")
        recording.states.append(StateUse(recording.layer, states := Value()))
        return states, recording.input("state_table")
