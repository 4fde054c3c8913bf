"""vLLM's engine arguments that are no fields of `EngineArgs`, and what becomes of each.

One that changes only how vLLM does its work is not needed, and gets one line that says so. One that
would change an answer, or promise a feature, is obeyed under another name or else refused.
"""

from typing import Any

from ferrule.text import checks

from .options import Alias, Check, not_needed, only_neutral, refused, warn

_KERNELS = "the backend chooses its own kernels and graphs"


def _attention_config(name: str, value: Any) -> None:
    is_non_causal = isinstance(value, dict) and value.get("use_non_causal")
    only_neutral("attention that is not causal", False)(f"{name}['use_non_causal']", is_non_causal)
    not_needed(_KERNELS, name)[name](name, value)


NOT_NEEDED: dict[str, Check] = {
    "attention_config": _attention_config,
    **not_needed(
        _KERNELS,
        """attention_backend moe_backend linear_backend sparse_indexer_topk_backend mamba_backend
        mamba_prefill_backend mamba_ssu_algorithm gdn_prefill_backend kda_prefill_backend
        kda_decode_backend mm_encoder_attn_backend kernel_config ir_op_priority monokernel
        enable_flashinfer_autotune compilation_config optimization_level performance_mode
        cudagraph_capture_sizes max_cudagraph_capture_size jit_monitor_mode jit_monitor_verbose
        use_replayssm replayssm_buffer_len kv_sharing_fast_prefill swa_bounded_replay
        lora_split_k_reduction specialize_active_lora""",
    ),
    **not_needed(
        "experts stay where they were loaded, and each replica holds them all",
        """enable_ep_weight_filter enable_eplb eplb_config all2all_backend
        expert_placement_strategy all2all_timeout_seconds""",
    ),
    **not_needed(
        "Ferrule arranges the work among its ranks and replicas itself",
        """enable_dbo ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold
        dbo_schedule dp_sync_interval disable_nccl_for_dp_synchronization enable_hc_sp
        enable_batch_sharded_sampling pp_microbatch_min_tokens fully_sharded_loras
        data_parallel_coordinator_startup_timeout_seconds cpu_distributed_timeout_seconds
        numa_bind numa_bind_nodes numa_bind_cpus master_addr master_port data_parallel_rpc_port""",
    ),
    **not_needed(
        "steps are bounded by max_num_batched_tokens and max_num_seqs alone",
        """max_num_scheduled_tokens max_num_active_seqs long_prefill_token_threshold
        long_prefill_token_threshold_adaptive scheduler_reserve_full_isl prefill_schedule_interval
        enable_prefill_hold prefill_hold_ttft_weight prefill_hold_max_wait watermark
        cache_aware_admission_window cache_aware_admission_threshold disable_chunked_mm_input""",
    ),
    **not_needed(
        "the backend decides how far ahead steps are scheduled",
        "async_scheduling async_scheduling_depth",
    ),
    **not_needed(
        "Ferrule lays out its own cache",
        """prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
        disable_hybrid_kv_cache_manager enable_extensible_kv_cache enable_cumem_allocator
        mamba_block_size mamba_cache_mode enable_mamba_shared_prefix_checkpoint""",
    ),
    **not_needed(
        "Ferrule has one way to read a checkpoint, and fetches only the files that it reads",
        """safetensors_load_strategy safetensors_prefetch_num_threads shuffle_safetensors_files
        safetensors_prefetch_block_size max_parallel_loading_workers model_loader_extra_config
        ignore_patterns release_weight_page_cache pt_load_map_location
        allow_deprecated_quantization""",
    ),
    **not_needed(
        "each rank has the whole image encoder, and a cache of its own for images",
        """mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_tensor_ipc mm_processor_device
        mm_ipc_gpu_memory_gb mm_device_do_normalize enable_shm_tensor_arena encoder_cache_size
        skip_mm_profiling renderer_num_workers""",
    ),
    **not_needed(
        "Ferrule has its own logs and metrics, and reads FERRULE_LOGGING_LEVEL",
        """log_level logging_config aggregate_engine_logging enable_logging_iteration_details
        show_hidden_metrics_for_version collect_detailed_traces kv_cache_metrics cudagraph_metrics
        kv_cache_metrics_sample custom_histogram_buckets enable_mfu_metrics watchdog_config
        enable_mm_processor_stats enable_layerwise_nvtx_tracing ray_workers_use_nsight
        fail_on_environ_validation""",
    ),
    **not_needed(
        "it only tunes a feature that Ferrule does not have",
        """dcp_comm_backend dcp_q_replicate dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        elastic_ep_max_dp_size offload_backend cpu_offload_params offload_num_in_group
        offload_prefetch_step offload_params max_num_inflight_kv_loads max_async_kv_loads_per_step
        mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_every_wrap video_pruning_method max_expert_lora_rank
        max_lora_cls_labels enable_mixed_moe_lora_format enable_moe_shared_loras sleep_mode_backend
        sleep_mode_offload_cudagraph sleep_preserve_parameter_names enable_nccl_comm_suspend
        mamba_cache_philox_rounds fault_tolerance_config engram_config""",
    ),
    **not_needed("adapters may always change the embedding", "enable_lora_embedding_modules"),
    **not_needed("a busy server merges a stream's chunks by itself", "stream_interval"),
    **not_needed("preempted requests are computed again, never swapped", "swap_space"),
    **not_needed("requests are logged only with enable_log_requests", "disable_log_requests"),
}

UNSUPPORTED: dict[str, Check] = {
    **refused("offloading weights", "cpu_offload_gb offload_group_size", 0),
    **refused("an outside store for the KV cache", "kv_offloading_backend", "native"),
    **refused(
        "split prefill, or another transfer of caches",
        "kv_transfer_config ec_transfer_config ec_manager_config mm_encoder_only tokens_only",
        False,
    ),
    **refused("events about caches", "kv_events_config ec_events_config"),
    **refused(
        "context parallelism", "prefill_context_parallel_size decode_context_parallel_size", 1
    ),
    **refused("a command on each machine (Ray spans machines)", "nnodes", 1),
    **refused("a command on each machine (Ray spans machines)", "node_rank", 0),
    **refused(
        "replicas that are started apart",
        "data_parallel_rank data_parallel_start_rank data_parallel_address",
    ),
    **refused(
        "replicas that are started apart",
        """data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
        enable_elastic_ep enable_fault_tolerance""",
        False,
    ),
    **refused("a list of devices (set the vendor's variable for that)", "device_ids"),
    **refused("a limit on queued tokens (see --max-queued-bytes)", "max_num_queued_tokens"),
    **refused("custom logits processors", "logits_processors masked_token_ids", []),
    **refused(
        "another way to sample",
        "use_fp64_gumbel enable_trace_replay watermark_config diffusion_config",
        False,
    ),
    **refused(
        "extras in a reply",
        """return_sampling_mask aux_output_config
        per_request_spec_decode_metrics""",
        *(False, "none"),
    ),
    **refused(
        "vLLM's own transfer of weights (call update_weights)",
        "checkpoint_prepare_on_startup model_share_config",
        False,
    ),
    **refused("prompts given as embeddings", "enable_prompt_embeds enable_mm_embeds", False),
    **refused("audio or video", "media_io_kwargs video_pruning_rate", {}, 0),
    **refused("images placed within a string of content", "interleave_mm_strings", False),
    **refused(
        "recurrent states in less than float32",
        """mamba_cache_dtype mamba_ssm_cache_dtype enable_mamba_cache_stochastic_rounding
        mamba_config""",
        *("auto", "float32", False, {}),
    ),
    **refused(
        "quantization that differs by layer",
        "quantization_config kv_cache_dtype_skip_layers mm_encoder_attn_dtype",
        [],
    ),
    **refused(
        "more of LoRA",
        "lora_dtype lora_target_modules default_mm_loras enable_tower_connector_lora",
        *("auto", False),
    ),
    **refused(
        "a model's parts from different places", "hf_config_path code_revision model_weights", ""
    ),
    **refused(
        "plugins written for vLLM",
        """worker_cls scheduler_cls model_class_overrides io_processor_plugin
        reasoning_parser_plugin additional_config""",
        *("", "auto", {}),
    ),
}


def _speculation(key: str) -> Alias:
    def alias(name: str, value: Any, given: dict[str, Any]) -> None:
        config = checks.mapping("speculative_config", given.get("speculative_config") or {})
        given["speculative_config"] = config | {key: value}

    return alias


def _language_model_only(name: str, value: Any, given: dict[str, Any]) -> None:
    if checks.flag(name, value):
        given["limit_mm_per_prompt"] = {"image": 0}


def _data_parallel_backend(name: str, value: Any, given: dict[str, Any]) -> None:
    if checks.choice(name, value, ("mp", "ray")) == "ray":
        given["distributed_executor_backend"] = "ray"


def _data_parallel_size_local(name: str, value: Any, given: dict[str, Any]) -> None:
    only_neutral("replicas that are started apart", given.get("data_parallel_size", 1))(name, value)


def _reasoning_config(name: str, value: Any, given: dict[str, Any]) -> None:
    for key, each in checks.mapping(name, value).items():
        if key != "reasoning_parser":
            only_neutral("more than a parser's own rules", "", False)(f"{name}[{key!r}]", each)
        elif each:
            given["reasoning_parser"] = given.get("reasoning_parser") or each


def _structured_outputs_config(name: str, value: Any, given: dict[str, Any]) -> None:
    config = dict(checks.mapping(name, value))
    if config.pop("backend", "auto") not in ("auto", "guidance"):
        warn(f"{name}['backend'] is not needed: llguidance enforces every constraint")
    _reasoning_config(name, config, given)


ALIASES: dict[str, Alias] = {
    "spec_method": _speculation("method"),
    "spec_model": _speculation("model"),
    "spec_tokens": _speculation("num_speculative_tokens"),
    "language_model_only": _language_model_only,
    "data_parallel_backend": _data_parallel_backend,
    "data_parallel_size_local": _data_parallel_size_local,
    "reasoning_config": _reasoning_config,
    "structured_outputs_config": _structured_outputs_config,
}

OF_THE_SERVER = refused("broadcast weights outside `ferrule serve`", "weight_transfer_config")
OTHER_NAMES = (*NOT_NEEDED, *UNSUPPORTED, *ALIASES)

# As flags they take one word, but for these, and for the switches named `enable_` or `disable_`.
SWITCHES = """async_scheduling monokernel jit_monitor_verbose use_replayssm kv_sharing_fast_prefill
swa_bounded_replay specialize_active_lora fully_sharded_loras numa_bind dcp_q_replicate
long_prefill_token_threshold_adaptive scheduler_reserve_full_isl shuffle_safetensors_files
release_weight_page_cache allow_deprecated_quantization mm_device_do_normalize skip_mm_profiling
aggregate_engine_logging kv_cache_metrics cudagraph_metrics ray_workers_use_nsight tokens_only
fail_on_environ_validation mm_encoder_fp8_scale_save_every_wrap sleep_mode_offload_cudagraph
mm_encoder_only data_parallel_hybrid_lb data_parallel_external_lb use_fp64_gumbel
data_parallel_multi_port_external_lb return_sampling_mask checkpoint_prepare_on_startup
interleave_mm_strings language_model_only"""
LISTS = """cudagraph_capture_sizes numa_bind_nodes numa_bind_cpus ignore_patterns logits_processors
collect_detailed_traces cpu_offload_params offload_params sleep_preserve_parameter_names
masked_token_ids kv_cache_dtype_skip_layers lora_target_modules"""
