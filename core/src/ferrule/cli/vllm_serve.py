"""The flags of `vllm serve` that are no fields of `ServerArgs`, sorted as in `api/vllm_args.py`."""

import argparse

from ferrule.api.flags import add_hidden_flags
from ferrule.api.options import not_needed, refused

_OTHERS = {
    **not_needed("one front end serves all replicas", "api_server_count"),
    **not_needed(
        "Ferrule has its own logs and metrics",
        """disable_access_log_for_endpoints enable_log_outputs enable_log_deltas log_error_stack
        enable_server_load_tracking""",
    ),
    **not_needed(
        "see --max-header-bytes and --max-request-bytes",
        "h11_max_incomplete_event_size h11_max_header_count max_tokenize_tokens",
    ),
    **not_needed("a request may always set mm_processor_kwargs", "trust_request_mm_kwargs"),
    **not_needed("the routes for token ids are always on", "enable_scale_out"),
    **not_needed("no page fetches anything from elsewhere", "enable_offline_docs"),
    **not_needed(
        "it only tunes a feature that Ferrule does not have",
        """cohere_is_reasoning_model cohere_format enable_flash_late_interaction fingerprint_value
        endpoint_plugin_stop_timeout data_parallel_supervisor_port dp_supervisor_probe_interval_s
        dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold""",
    ),
    **refused("a command on each machine", "headless headless_client_handshake_address", False),
    **refused("gRPC", "grpc grpc_port", False),
    **refused("plugins written for vLLM", "tool_parser_plugin", ""),
    **refused("tools that the server runs", "tool_server"),
    **refused("more settings of TLS (a proxy has them)", "ssl_ciphers enable_ssl_refresh", False),
    **refused(
        "vLLM's ways to rewrite a request",
        """exclude_tools_when_tool_choice_none tool_strict_level reasoning_effort_map
        anthropic_disabled_thinking_effort""",
        *(False, "auto"),
    ),
    **refused(
        "more of vLLM's routes and fields",
        """enable_tokenizer_info_endpoint enable_prompt_token_ids
        enable_per_request_metrics mm_tensor_refs_config fingerprint_mode""",
        *(False, "none"),
    ),
}
_SWITCHES = """log_error_stack trust_request_mm_kwargs cohere_is_reasoning_model headless grpc
exclude_tools_when_tool_choice_none"""


def add_vllm_server_flags(parser: argparse.ArgumentParser) -> None:
    add_hidden_flags(parser, _OTHERS, switches=_SWITCHES)
    hidden = argparse.SUPPRESS
    parser.add_argument(
        "--max-num-queued-reqs", dest="max_queued_requests", type=int, default=hidden, help=hidden
    )


def check_vllm_server_flags(args: argparse.Namespace) -> None:
    for name, check in _OTHERS.items():
        check(name, getattr(args, name, None))
