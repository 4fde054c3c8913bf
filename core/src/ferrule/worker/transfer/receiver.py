"""One rank's end of a trainer's broadcasts."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from ferrule.backend.buffers import HOST, NO_DATA
from ferrule.weights.update import IN_A_LAYER

from . import nccl
from .groups import GlooGroup, Group, within
from .messages import Manifest, Meeting
from .packing import broadcasts

Load = Callable[[Mapping[str, Tensor]], None]

# A write has a fixed cost, so tensors wait for others. The device must have room for them.
_BATCH_BYTES = 2**30


class Receiver:
    def __init__(self, meeting: Meeting, rank: int, device: torch.device) -> None:
        """Join the trainer's group. `rank` counts over all of the engine's workers."""
        self._meeting, rank = meeting, meeting.rank_offset + rank
        join: Callable[[], Group] = partial(GlooGroup, meeting, rank)
        if meeting.backend == "nccl":
            if device == HOST:
                raise ValueError("NCCL needs workers on GPUs; use the backend 'gloo'")
            nccl.library()
            join = partial(nccl.NcclGroup, meeting, rank, device)
        try:
            self._group: Group | None = within(meeting.timeout, join)
        except (OSError, RuntimeError) as error:
            raise self._failure("did not join", error) from error

    def receive(self, manifest: Manifest, check: Load, load: Load) -> None:
        """`check` gets all names and shapes before `load` gets any values, a batch at a time.

        After a refusal the rest is still taken, or the trainer would wait and never hear of it.
        """
        dtypes = (getattr(torch, name) for name in manifest.dtype_names)
        forms = {
            name: torch.empty(shape, dtype=dtype, device=NO_DATA)
            for name, shape, dtype in zip(manifest.names, manifest.shapes, dtypes, strict=True)
        }
        arrivals = self._arrivals(manifest, forms)
        try:
            _load_in_batches(forms, arrivals, check, load)
        finally:
            for _ in arrivals:
                pass

    def close(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def _arrivals(
        self, manifest: Manifest, forms: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        if (group := self._group) is None:
            raise ValueError("the trainer's group is broken; call /init_weight_transfer_engine")
        names, sizes = list(forms), [form.nbytes for form in forms.values()]
        new_bytes = partial(torch.empty, dtype=torch.uint8, device=group.device)
        try:
            for spans in broadcasts(sizes, manifest.packing, manifest.buffer_bytes):
                group.receive(buffer := new_bytes(spans[-1].end), manifest.source)
                for index, start, stop, offset in spans:
                    if not start:
                        data = new_bytes(sizes[index])
                    data[start:stop] = buffer[offset : offset + stop - start]
                    if stop == sizes[index]:
                        form = forms[names[index]]
                        yield names[index], data.view(form.dtype).view(form.shape)
                del buffer
        except (OSError, RuntimeError) as error:
            self.close()
            raise self._failure("did not get its weights through", error) from error

    def _failure(self, what: str, error: Exception) -> ConnectionError:
        meeting = self._meeting
        reason = str(error).partition("\n")[0] or f"nothing came for {meeting.timeout:g} seconds"
        return ConnectionError(
            f"the trainer at {meeting.host}:{meeting.port} {what} ({reason}); if it is only slow, "
            "raise the timeout of --weight-transfer-config, and call /init_weight_transfer_engine"
        )


def _load_in_batches(
    forms: Mapping[str, Tensor], arrivals: Iterator[tuple[str, Tensor]], check: Load, load: Load
) -> None:
    """Each batch has every layer's names, with or without data, as names tell each other apart.

    What is in no layer waits for the last batch, since a tied head must come with its embedding.
    """
    layers = {name: form for name, form in forms.items() if IN_A_LAYER.search(name)}
    zeros = {
        name: torch.zeros((), dtype=form.dtype, device=HOST).expand(form.shape)
        for name, form in forms.items()
        if name not in layers
    }
    check(layers | zeros)
    batch, others, room = dict(layers), {}, _BATCH_BYTES
    for name, tensor in arrivals:
        if name not in layers:
            others[name] = tensor
            continue
        batch[name], room = tensor, room - tensor.nbytes
        if room < 0:
            load(batch)
            batch, room = dict(layers), _BATCH_BYTES
    load(batch | others)
