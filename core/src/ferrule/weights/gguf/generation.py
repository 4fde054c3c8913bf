"""The generation_config.json that a GGUF file's metadata amounts to."""

from typing import Any

from .reader import GGUFFile

TOKENS = "tokenizer.ggml.tokens"

_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_p": "top_p",
    "general.sampling.top_k": "top_k",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
}
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_STOP_KEYS = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
# Most files give one of a model's several stop tokens, and count on the others' names.
_STOP_NAMES = {
    *(b"<|end_of_text|>", b"<|eot_id|>", b"<|eom_id|>"),  # Llama 3
    *(b"<|eot|>", b"<|eom|>"),  # Llama 4
    *(b"<|endoftext|>", b"<|im_end|>", b"<|end|>"),  # Qwen, Phi
    *(b"<eos>", b"<end_of_turn>", b"<turn|>", b"<|tool_response>"),  # Gemma
}
# In gpt-oss `<|end|>` ends only a message, such as the reasoning, and the reply goes on.
_HARMONY_STOPS = {b"<|return|>", b"<|call|>"}


def generation_config(file: GGUFFile) -> dict[str, Any]:
    sampling = {ours: file.metadata[key] for key, ours in _SAMPLING.items() if key in file.metadata}
    tokens = file.array(TOKENS, bytes) if TOKENS in file.metadata else []
    if _SUPPRESSED in file.metadata:
        sampling["suppress_tokens"] = file.array(_SUPPRESSED, int)
    return sampling | {"eos_token_id": stop_token_ids(file, tokens)}


def stop_token_ids(file: GGUFFile, tokens: list[bytes]) -> list[int]:
    given = [file.get(key, int) for key in _STOP_KEYS if key in file.metadata]
    if outside := [each for each in given if tokens and not 0 <= each < len(tokens)]:
        raise file.error(f"its stop token {outside[0]} is not among its {len(tokens)} tokens")
    is_harmony = _HARMONY_STOPS.issubset(tokens)
    names = _STOP_NAMES - {b"<|end|>"} | _HARMONY_STOPS if is_harmony else _STOP_NAMES
    named = [token_id for token_id, token in enumerate(tokens) if token in names]
    return list(dict.fromkeys(given + named))
