"""What to load and how to run it: vLLM's `EngineArgs`."""
# ruff: noqa: RUF009  (`option` makes a dataclass field)

import argparse
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self, TypeVar

from ferrule.backend.setup import Options
from ferrule.models.config import Drafting
from ferrule.models.pooling.detect import is_pooling_model
from ferrule.models.pooling.recipe import TASKS, PoolingChoices
from ferrule.text import checks
from ferrule.text.replies.model_format import reasoning_parser
from ferrule.weights.source import LOAD_FORMATS, ModelSource
from ferrule.worker.protocol import WorkerConfig

from .flags import add_hidden_flags, add_option_flags, given_options
from .options import check_options, choice, integer, number, option, vllm_keywords, warn
from .speculation import DRAFTERS, NO_DRAFTS, check_speculative_config
from .vllm_args import ALIASES, NOT_NEEDED, OF_THE_SERVER, OTHER_NAMES, UNSUPPORTED

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_Parser = TypeVar("_Parser", bound=argparse.ArgumentParser)
_DTYPES = ("auto", "bfloat16", "float16", "float32", "half", "float")
_ROUNDINGS = ("fp8", "q8_0", "q4_0")
# What vLLM may be told of a checkpoint, which says so itself.
_DETECTED = (
    *("awq", "awq_marlin", "compressed-tensors", "gguf", "gptq", "gptq_marlin"),
    *("modelopt", "modelopt_fp4", "moe_wna16", "mxfp4"),
)
_size = integer(1, 2**31 - 1)
# vLLM's other loaders of the same files.
_LOADERS = {"hf": "auto"} | dict.fromkeys(
    ("fastsafetensors", "instanttensor", "runai_streamer"), "safetensors"
)
PROFILER_SWITCHES = {
    "torch_profiler_with_stack": "with_stack",
    "torch_profiler_with_flops": "with_flops",
    "torch_profiler_with_memory": "profile_memory",
    "torch_profiler_record_shapes": "record_shapes",
}
"""Keys of `profiler_config`, and the argument of `torch.profiler.profile` that each is."""
_with_vllms_others = vllm_keywords(
    unsupported=NOT_NEEDED | UNSUPPORTED | OF_THE_SERVER, aliases=ALIASES
)


def _model_len(name: str, value: Any) -> int:
    is_auto = isinstance(value, str) and value == "auto"
    return -1 if is_auto or checks.integer(name, value) == -1 else _size(name, value)


def _dtype(name: str, value: Any) -> str:
    """A `torch.dtype` is known by how it prints, which spares importing torch."""
    dtype = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
    checks.choice(name, dtype, _DTYPES)
    return {"half": "float16", "float": "float32"}.get(dtype, dtype)


def _device(name: str, value: Any) -> str:
    return checks.text(name, str(value) if type(value).__module__ == "torch" else value)


def _token(name: str, value: Any) -> str | bool:
    if not isinstance(value, str | bool):  # the message must not show it
        raise checks.InputError(f"{name} must be a string, or True for the saved token", name)
    return value


def _may_be_empty(name: str, value: Any) -> str:
    return checks.text(name, value, may_be_empty=True)


def _names(name: str, value: Any) -> str | list[str]:
    return checks.text(name, value) if isinstance(value, str) else checks.texts(name, value)


def _load_format(name: str, value: Any) -> str:
    if ours := _LOADERS.get(checks.text(name, value)):
        warn(f"{name}={value!r} is not needed: Ferrule reads the same files with its own loader")
    return ours or checks.choice(name, value, LOAD_FORMATS)


def _cache_dtype(name: str, value: Any) -> str:
    known = ("auto", "fp8", "fp8_e4m3", "fp8_per_token_head", "bfloat16", "float16")
    return checks.choice(name, value, known)


def _tokenizer_mode(name: str, value: Any) -> str:
    if checks.text(name, value) not in ("auto", "hf", "mistral"):
        raise checks.unsupported(name, value, "a tokenizer or a chat renderer of vLLM's own")
    return value


def _profiler_config(name: str, value: Any) -> dict[str, Any] | None:
    config = checks.mapping(name, value)
    if not config.get("profiler") and not config.get("torch_profiler_dir"):
        return None
    switches = (*PROFILER_SWITCHES, "torch_profiler_use_gzip")
    for key in config.keys() - {"profiler", "torch_profiler_dir"}:
        checks.flag(f"{name}[{checks.choice(f'a key of {name}', key, switches)!r}]", config[key])
    checks.choice(f"{name}['profiler']", config.get("profiler", "torch"), ["torch"])
    folder = checks.path(f"{name}['torch_profiler_dir']", config.get("torch_profiler_dir"))
    return config | {"torch_profiler_dir": folder}


def _pooler_config(name: str, value: Any) -> dict[str, Any]:
    known: dict[str, Any] = {
        "task": choice(*TASKS),
        "pooling_type": choice("CLS", "MEAN", "LAST", "ALL"),
        "seq_pooling_type": choice("CLS", "MEAN", "LAST"),
        "tok_pooling_type": choice("ALL"),
        "use_activation": checks.flag,
        "dimensions": _size,
    }
    given = checks.mapping(name, value)
    renamed = {"use_activation" if key == "normalize" else key: x for key, x in given.items()}
    return {
        key: known[checks.choice(f"a key of {name}", key, known)](f"{name}[{key!r}]", each)
        for key, each in renamed.items()
        if each is not None
    }


def _media_limits(name: str, value: Any) -> dict[str, Any]:
    """A limit may be {"count": 4, "width": 512}, whose sizes only tune vLLM's profile."""
    limits = {
        kind: limit.get("count", 999) if isinstance(limit, dict) else limit
        for kind, limit in checks.mapping(name, value).items()
    }
    if any(limit for kind, limit in limits.items() if kind != "image"):
        raise checks.unsupported(name, value, "audio or video")
    checks.integer(f"{name}['image']", limits.get("image", 0), 0)
    return limits


@_with_vllms_others
@dataclass
class EngineArgs:
    """None leaves a choice to the model or the backend."""

    model: str = option(DEFAULT_MODEL, checks.path, "a folder, a GGUF file, or a name on the hub")
    _: KW_ONLY
    revision: str | None = option(None, checks.text, "the model's branch, tag or commit")
    download_dir: str | None = option(None, checks.path, "where downloads are kept")
    hf_token: str | bool | None = option(None, _token, "for private models", secret=True)
    hf_overrides: dict[str, Any] | None = option(
        None, checks.mapping, "fields that replace those of config.json"
    )
    load_format: str = option(
        "auto", _load_format, "auto, safetensors, pt, gguf, mistral, or dummy for random weights"
    )
    dtype: str = option("auto", _dtype, "auto, bfloat16, float16 or float32")
    quantization: str | None = option(
        None,
        choice(*_ROUNDINGS, *_DETECTED),
        "fp8, q8_0 or q4_0 rounds the weights as they load",
    )
    kv_cache_dtype: str = option("auto", _cache_dtype, "auto for the model's dtype, or fp8")
    model_impl: str = option(
        "auto",
        choice("auto", "ferrule", "vllm", "transformers"),
        "whose model code runs: auto, ferrule or transformers",
    )
    runner: str = option(
        "auto",
        choice("auto", "generate", "pooling"),
        "generate for text, or pooling for vectors and scores; auto goes by the model's files",
    )
    convert: str = option(
        "auto",
        choice("auto", "none", "embed", "classify"),
        "embed or classify uses a model so, whatever it was saved as",
    )
    pooler_config: dict[str, Any] | None = option(
        None, _pooler_config, 'changes to the model\'s pooling, as {"pooling_type": "MEAN"}'
    )
    disable_sliding_window: bool = option(False, checks.flag, "end the context at the window")
    served_model_name: str | list[str] | None = option(None, _names, "the model's public name")

    tokenizer: str | None = option(
        None, checks.path, "where the tokenizer is, if not with the model"
    )
    tokenizer_revision: str | None = option(None, checks.text, "its branch, tag or commit")
    skip_tokenizer_init: bool = option(False, checks.flag, "work with token ids alone")
    trust_remote_code: bool = option(False, checks.flag, "run the model's own Python code")
    chat_template: str | None = option(
        None, checks.path, "a Jinja chat template, or a file with one"
    )
    trust_special_tokens: bool = option(
        False, checks.flag, "let user, system and tool text hold special tokens, as vLLM does"
    )
    reasoning_parser: str | None = option(
        None, reasoning_parser, "one of vLLM's names, or none; the default goes by the template"
    )
    generation_config: str = option(
        "auto", checks.path, "sampling defaults: auto for the model's, vllm for none, or a folder"
    )
    override_generation_config: dict[str, Any] | None = option(
        None, checks.mapping, "fields that replace those of generation_config.json"
    )

    limit_mm_per_prompt: dict[str, Any] | None = option(
        None,
        _media_limits,
        'most images in a prompt, as {"image": 4}; 0, or --language-model-only, skips the encoder',
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None, checks.mapping, "settings of the model's image processor"
    )
    allowed_local_media_path: str = option(
        "", checks.path, "a folder whose images file: URLs may name"
    )
    allowed_media_domains: list[str] | None = option(
        None, checks.texts, "the only hosts that image URLs may name, private ones included"
    )
    image_fetch_timeout: float = option(
        10.0, number(0, 3600, above=True), "seconds for all of a prompt's image URLs"
    )
    max_image_bytes: int = option(20 * 2**20, _size, "largest image file that a URL may bring")
    max_image_pixels: int = option(2**26, _size, "most pixels in an image")

    enable_lora: bool = option(False, checks.flag, "let requests name LoRA adapters")
    enable_expert_lora: bool = option(
        False, checks.flag, "let adapters change experts and routers too, which slows all requests"
    )
    max_loras: int = option(1, _size, "most adapters on the device, and so in one step")
    max_lora_rank: int = option(16, _size, "highest rank of an adapter")
    max_cpu_loras: int | None = option(None, _size, "most adapters kept in the host's memory")

    tensor_parallel_size: int = option(1, _size, "devices that share each layer")
    enable_expert_parallel: bool = option(
        False, checks.flag, "give those devices whole experts, and not a slice of each"
    )
    pipeline_parallel_size: int = option(1, _size, "stages that the layers are divided among")
    data_parallel_size: int = option(1, _size, "replicas of the model behind one engine")
    distributed_executor_backend: str | None = option(
        None,
        choice("uni", "mp", "ray", "external_launcher"),
        "mp for this machine, ray for a Ray cluster, or external_launcher under torchrun",
    )
    distributed_timeout_seconds: float = option(
        300.0, number(0, 1e6, above=True), "how long a step, or a silent worker, is waited for"
    )

    device: str = option("auto", _device, "a backend's name, or auto for the best usable one")
    backend_options: dict[str, Any] | None = option(
        None, checks.mapping, "settings that only the chosen backend knows"
    )
    seed: int = option(0, integer(high=2**64 - 1), "seeds the requests that have no seed")
    deterministic: bool = option(False, checks.flag, "make logits independent of batching")
    enforce_eager: bool = option(False, checks.flag, "capture no graphs")
    compiled_programs: str | None = option(
        None, checks.path, "a file from `ferrule compile`, which also sets the KV cache's size"
    )
    gpu_memory_utilization: float = option(
        0.92, number(0, 1, above=True), "the share of the device's memory to use"
    )
    kv_cache_memory_bytes: int | None = option(None, integer(1), "the KV cache's size in bytes")
    kv_offloading_size: float | None = option(
        None, number(0, 2**20), "GiB of host memory for cached prefixes that leave the device"
    )
    num_gpu_blocks_override: int | None = option(None, _size, "the KV cache's size in blocks")
    block_size: int | None = option(
        None, _size, "tokens in a KV cache block; the backend has a default"
    )
    max_model_len: int | None = option(
        None,
        _model_len,
        "most tokens of a prompt with its output; the default is the model's, and auto what fits",
    )
    max_num_seqs: int | None = option(
        None, _size, "most sequences that run at once; the backend has a default"
    )
    max_num_batched_tokens: int | None = option(
        None, _size, "most tokens in a step; the backend has a default"
    )
    enable_prefix_caching: bool = option(True, checks.flag, "reuse prompts' computed prefixes")
    enable_chunked_prefill: bool = option(True, checks.flag, "split long prompts over steps")
    speculative_config: dict[str, Any] | None = option(
        None,
        check_speculative_config,
        'drafts, as {"method": "suffix"}; the method "none" turns off the default ones',
    )
    scheduling_policy: str = option(
        "fcfs", choice("fcfs", "priority"), "fcfs goes by arrival, priority by a request's priority"
    )
    max_logprobs: int = option(20, integer(-1), "most logprobs for a token; -1 is no limit")
    logprobs_mode: str = option(
        "raw_logprobs",
        choice("raw_logprobs", "processed_logprobs"),
        "raw_logprobs, or processed_logprobs for those after penalties, temperature and filters",
    )
    enable_return_routed_experts: bool = option(
        False, checks.flag, "give each sample the experts that its tokens went to"
    )
    disable_log_stats: bool = option(False, checks.flag, "keep no timings of requests")
    use_tqdm_on_load: bool = option(True, checks.flag, "show progress while loading")
    enable_sleep_mode: bool = option(False, checks.flag, "refuse a backend that cannot sleep")
    worker_extension_cls: str = option(
        "", _may_be_empty, "a class whose methods collective_rpc can call, as module.Class"
    )
    profiler_config: dict[str, Any] | None = option(None, _profiler_config, "")

    # vLLM's, with nothing to decide here. They have no help, and so are hidden from `--help`.
    # Mistral's files hold the same tokenizer and config as transformers' files beside them.
    tokenizer_mode: str = option("auto", _tokenizer_mode, "")
    config_format: str = option("auto", choice("auto", "hf", "mistral"), "")
    disable_custom_all_reduce: bool = option(False, checks.flag, "")
    rope_scaling: dict[str, Any] | None = option(None, checks.mapping, "")
    rope_theta: float | None = option(None, number(1, 1e30), "")

    def __post_init__(self) -> None:
        check_options(self)
        if self.kv_cache_dtype in _DTYPES[1:]:
            if self.dtype not in ("auto", self.kv_cache_dtype):
                limit = f"'auto', 'fp8' or the model's dtype, which is {self.dtype!r}"
                raise checks.invalid("kv_cache_dtype", self.kv_cache_dtype, limit)
            self.dtype, self.kv_cache_dtype = self.kv_cache_dtype, "auto"
        if self.runner == "generate" and (self.pooler_config or self.convert in TASKS):
            raise checks.InputError(
                "convert and pooler_config are for runner='pooling'; leave them or runner out",
                "runner",
            )
        if self.enable_expert_lora and not self.enable_lora:
            raise checks.InputError("enable_expert_lora needs enable_lora=True", "enable_lora")
        if self.max_cpu_loras and self.max_cpu_loras < self.max_loras:
            limit = f"at least max_loras, which is {self.max_loras}"
            raise checks.invalid("max_cpu_loras", self.max_cpu_loras, limit)
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise checks.InputError(
                "kv_offloading_size keeps cached prefixes, so it needs enable_prefix_caching=True",
                "kv_offloading_size",
            )
        if self.enable_return_routed_experts and self.pipeline_parallel_size > 1:
            limit = "1 with enable_return_routed_experts; use tensor_parallel_size"
            raise checks.invalid("pipeline_parallel_size", self.pipeline_parallel_size, limit)
        if has_draft_model(self) and self.distributed_executor_backend == "ray":
            raise checks.InputError(
                "a draft model runs in the engine's own process, which has no device with "
                "distributed_executor_backend='ray'; use 'mp', or the method 'ngram'",
                "speculative_config",
            )
        method = (self.speculative_config or {}).get("method")
        if method in DRAFTERS and self.pipeline_parallel_size > 1:
            raise checks.InputError(
                f"the method {method!r} reads hidden states and weights of the whole model, which "
                "pipeline_parallel_size spreads over stages; use tensor_parallel_size, or the "
                "method 'suffix'",
                "speculative_config",
            )
        for name in ("rope_scaling", "rope_theta"):
            if (value := getattr(self, name)) is not None:
                warn(f"{name} is retired; it is taken as hf_overrides={{{name!r}: ...}}")
                self.hf_overrides = {name: value, **(self.hf_overrides or {})}
                setattr(self, name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        """Slots would refuse as much, but then scripts could not pass on `**vars(args)`."""
        if name not in (known := self.__dataclass_fields__):
            raise AttributeError(f"EngineArgs has no {name!r}{checks.did_you_mean(name, known)}")
        super().__setattr__(name, value)

    @classmethod
    def add_cli_args(cls, parser: _Parser) -> _Parser:
        """Give a script's parser a flag for each argument, with its default."""
        add_option_flags(parser, "engine", cls, greedy_lists=True)
        add_hidden_flags(parser, OTHER_NAMES, greedy_lists=True)
        parser.set_defaults(**{field.name: field.default for field in fields(cls)})
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The script's own attributes of `args` are left out."""
        return cls(**given_options(args, cls, OTHER_NAMES))


@_with_vllms_others
@dataclass(kw_only=True)
class AsyncEngineArgs(EngineArgs):
    enable_log_requests: bool = option(False, checks.flag, "log each prompt and its parameters")
    max_log_len: int | None = option(None, integer(0), "most characters or ids of a logged prompt")

    def __post_init__(self) -> None:
        if self.profiler_config:
            warn("profiler_config has no effect: only LLM and LLMEngine have start_profile")
            self.profiler_config = None
        super().__post_init__()


def asked_drafts(args: EngineArgs) -> dict[str, Any] | None:
    return None if args.speculative_config == NO_DRAFTS else args.speculative_config


def wants_default_drafts(args: EngineArgs) -> bool:
    """Random weights are for timing, and they repeat themselves as no trained model does."""
    return args.speculative_config is None and args.load_format != "dummy"


def has_draft_model(args: EngineArgs) -> bool:
    return (args.speculative_config or {}).get("method") == "draft_model"


def drafting(args: EngineArgs) -> Drafting | None:
    if not (config := asked_drafts(args)):
        return None
    method, max_tokens = config["method"], config["num_speculative_tokens"]
    if method == "eagle3":
        source = draft_source(model_source(args), config)
        return Drafting(max_tokens=max_tokens, drafter=method, source=source)
    return Drafting(max_tokens=max_tokens, drafter=method if method == "mtp" else None)


def is_pooling(args: EngineArgs, source: ModelSource) -> bool:
    if args.runner != "auto":
        return args.runner == "pooling"
    is_asked_for = args.convert in TASKS or bool(args.pooler_config)
    return is_asked_for or is_pooling_model(source, args.hf_overrides or {})


def model_source(args: EngineArgs) -> ModelSource:
    return ModelSource(args.model, args.revision, args.download_dir, args.hf_token)


def draft_source(model: ModelSource, config: Mapping[str, Any]) -> ModelSource:
    """The head or the draft model of a `speculative_config`. It is fetched as the model is."""
    return replace(model, name=config["model"], revision=config.get("revision"))


def tokenizer_source(args: EngineArgs) -> ModelSource:
    name = args.tokenizer or args.model
    revision = args.tokenizer_revision or (args.revision if name == args.model else None)
    return ModelSource(name, revision, args.download_dir, args.hf_token)


def model_names(args: EngineArgs) -> list[str]:
    names = args.served_model_name or args.model
    return [names] if isinstance(names, str) else names


def model_name(args: EngineArgs) -> str:
    return model_names(args)[0]


def num_workers(args: EngineArgs) -> int:
    return args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size


def worker_config(args: EngineArgs) -> WorkerConfig:
    pooling = PoolingChoices(args.convert, args.pooler_config or {})
    return WorkerConfig(
        source=model_source(args),
        device=args.device,
        options=Options(
            enforce_eager=args.enforce_eager,
            deterministic=args.deterministic,
            memory_utilization=args.gpu_memory_utilization,
            backend_options=args.backend_options or {},
            quantization=args.quantization if args.quantization in _ROUNDINGS else None,
            fp8_cache=args.kv_cache_dtype != "auto",
            expert_parallel=args.enable_expert_parallel,
            num_adapter_slots=args.max_loras if args.enable_lora else 0,
            max_adapter_rank=args.max_lora_rank,
            adapts_experts=args.enable_expert_lora,
            processed_logprobs=args.logprobs_mode == "processed_logprobs",
            routed_experts=args.enable_return_routed_experts,
        ),
        dtype=args.dtype,
        pooling=pooling if args.runner == "pooling" else None,
        load_format=args.load_format,
        hf_overrides=args.hf_overrides or {},
        max_model_len=None if args.max_model_len == -1 else args.max_model_len,
        fits_len_to_cache=args.max_model_len == -1,
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
        enable_chunked_prefill=args.enable_chunked_prefill,
        max_logprobs=args.max_logprobs,
        block_size=args.block_size,
        num_blocks=args.num_gpu_blocks_override,
        kv_cache_bytes=args.kv_cache_memory_bytes,
        host_cache_bytes=round((args.kv_offloading_size or 0) * 2**30),
        compiled_programs=args.compiled_programs,
        show_progress=args.use_tqdm_on_load,
        trust_remote_code=args.trust_remote_code,
        model_impl="ferrule" if args.model_impl == "vllm" else args.model_impl,
        disable_sliding_window=args.disable_sliding_window,
        language_model_only=(args.limit_mm_per_prompt or {}).get("image") == 0,
        drafting=drafting(args),
        must_sleep=args.enable_sleep_mode,
        extension=args.worker_extension_cls or None,
    )
