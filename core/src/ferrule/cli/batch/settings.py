"""The digest, in each row's id, of all that a batch's answers depend on beside their requests.

Output files hold it, so a later release must come to the same digest for the same settings.
"""

import hashlib
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ferrule.api.engine_args import AsyncEngineArgs, model_source, tokenizer_source
from ferrule.frontend.startup import pin_revisions
from ferrule.server.adapters import served_adapters
from ferrule.server.args import ServerArgs
from ferrule.text.chat import load_chat_template
from ferrule.text.files import read_text
from ferrule.weights.source import ModelSource

from .requests import digest

# Every option that is not at its default counts, unless it is here. So a new one counts unasked,
# and leaves old files valid.
_MAY_CHANGE = frozenset(
    (
        # Where and how fast the model runs, which moves answers by rounding alone.
        *("device", "enforce_eager", "gpu_memory_utilization", "kv_cache_memory_bytes"),
        *("num_gpu_blocks_override", "block_size", "max_num_seqs", "max_num_batched_tokens"),
        *("enable_prefix_caching", "enable_chunked_prefill", "scheduling_policy"),
        *("kv_offloading_size", "compiled_programs", "enable_expert_parallel"),
        "enable_sleep_mode",
        *("speculative_config", "tensor_parallel_size", "pipeline_parallel_size"),
        *("data_parallel_size", "distributed_executor_backend", "distributed_timeout_seconds"),
        *("disable_custom_all_reduce", "max_loras", "max_cpu_loras", "max_queued_requests"),
        # What is let in. A refused line is tried again, and its error names one of these.
        *("runner", "allow_embedding_token_ids"),
        *("served_model_name", "enable_lora", "max_lora_rank", "max_logprobs"),
        *("limit_mm_per_prompt", "allowed_local_media_path", "allowed_media_domains"),
        *("image_fetch_timeout", "max_image_bytes", "max_image_pixels"),
        *("trust_request_chat_template", "max_body_bytes", "max_json_depth", "max_json_values"),
        *("max_n", "max_stop_strings", "max_bad_words", "max_stop_length"),
        *("max_request_bytes", "max_queued_bytes", "max_stored_bytes"),
        # Logs, and how files are found.
        *("disable_log_stats", "use_tqdm_on_load", "enable_log_requests", "max_log_len"),
        *("download_dir", "hf_token", "tokenizer_mode", "config_format"),
    )
)
_NAME_FILES = ("model", "revision", "tokenizer", "tokenizer_revision", "lora_modules")
# A folder's files that count, beside the weights. Notes, logs and batches may lie there too.
_READ_BY_THE_ENGINE = re.compile(
    r"(generation_|tokenizer_|adapter_|processor_|preprocessor_)?config\.json"
    r"|(tokenizer|tekken|vocab|merges|added_tokens|special_tokens_map|chat_template)\.\w+"
    r"|adapter_model\.\w+|.*\.(model|tiktoken)"
)
_OF_POOLING_MODELS = ("modules.json", "*sentence_*.json", "[0-9]*_*/*")
_PIECE_BYTES, _READ_BYTES = 64 << 20, 1 << 20
_NUM_THREADS = 8

_Digests = list[Future[str]]
"""Of a file's pieces."""


class Settings:
    """Local files are known by their bytes, which threads read while the model loads."""

    def __init__(self, args: AsyncEngineArgs, options: ServerArgs) -> None:
        adapters = served_adapters(args, options)
        self.key_by_names = _key_by_names(args, options)
        """What the rows of release 0.1.0 have."""
        self.args = args = pin_revisions(args)
        self._options = _changed_options(args) | _changed_options(options)
        self._pool = ThreadPoolExecutor(_NUM_THREADS, "ferrule-digest")
        try:
            self._sources = {"model": self._contents(model_source(args), args.load_format)}
            if not args.skip_tokenizer_init and tokenizer_source(args) != model_source(args):
                self._sources["tokenizer"] = self._contents(tokenizer_source(args))
            for name, adapter in adapters.items():
                source = ModelSource(adapter.path, None, args.download_dir, args.hf_token)
                self._sources[f"adapter {name}"] = self._contents(source)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @cached_property
    def key(self) -> str:
        """Waits until the files have been read."""
        sources = {
            role: contents
            if isinstance(contents, str)
            else {name: [each.result() for each in pieces] for name, pieces in contents.items()}
            for role, contents in self._sources.items()
        }
        return digest([self._options, sources], num_bytes=4)

    def _contents(
        self, source: ModelSource, load_format: str = "dummy"
    ) -> str | dict[str, _Digests]:
        """A name on the hub with its commit, or the digests of the local files."""
        if source.commit:
            return f"{source.name}@{source.commit}"
        if file := source.gguf:
            parts = sorted({file.path, *(tensor.path for tensor in file.tensors.values())})
            return {f"part {index}": self._digests(path) for index, path in enumerate(parts)}
        folder = Path(source.name).expanduser()
        paths = [path for path in folder.iterdir() if _READ_BY_THE_ENGINE.fullmatch(path.name)]
        paths += folder.glob("additional_chat_templates/*.jinja")
        if self.args.runner == "pooling":
            paths += (path for pattern in _OF_POOLING_MODELS for path in folder.glob(pattern))
        if self.args.trust_remote_code:
            paths += folder.glob("*.py")
        if load_format != "dummy":
            paths += source.weight_files(load_format)
        return {str(p.relative_to(folder)): self._digests(p) for p in paths if p.is_file()}

    def _digests(self, path: Path) -> _Digests:
        starts = range(0, path.stat().st_size, _PIECE_BYTES)
        return [self._pool.submit(_digest_piece, path, start) for start in starts]


def _digest_piece(path: Path, start: int) -> str:
    state = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            state.update(file.read(_READ_BYTES))
    return state.hexdigest()


def _changed_options(options: AsyncEngineArgs | ServerArgs) -> dict[str, Any]:
    """Those that count and are not at their default, with a file's contents for its name."""
    changed = {
        field.name: value
        for field in fields(options)
        if field.name not in _MAY_CHANGE and field.name not in _NAME_FILES
        if (value := getattr(options, field.name)) not in (field.default, {})
    }
    if (folder := changed.get("generation_config", "vllm")) != "vllm":
        changed["generation_config"] = ModelSource(folder).json("generation_config.json")
    if template := changed.get("chat_template"):
        changed["chat_template"] = load_chat_template(template)
    return changed


def _key_by_names(args: AsyncEngineArgs, options: ServerArgs) -> str:
    """The digest of release 0.1.0, which knew a model by its name or path, and fewer options."""
    of_engine = (
        *("revision", "hf_overrides", "load_format", "dtype", "quantization", "kv_cache_dtype"),
        *("tokenizer", "tokenizer_revision", "chat_template", "reasoning_parser"),
        *("generation_config", "override_generation_config"),
    )
    of_requests = (
        *("chat_template_content_format", "default_chat_template_kwargs"),
        *("tool_call_parser", "lora_modules"),
    )
    settings: dict[str, Any] = {"mm_processor_kwargs": args.mm_processor_kwargs or {}}
    settings |= {"model": args.model} | {
        name: value
        for given, names in ((args, of_engine), (options, of_requests))
        for name in names
        if (value := getattr(given, name)) not in (None, "auto")
    }
    for name, value in settings.items():
        if name in ("model", "tokenizer", "generation_config") and os.path.isdir(value):
            settings[name] = os.path.realpath(value)
        elif name == "chat_template" and os.path.isfile(value):
            settings[name] = read_text(value, "the chat template")
    return digest(settings, num_bytes=4)
