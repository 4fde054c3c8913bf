"""What makes the two answer differently though both compute the same: defaults and templates."""

from typing import Any, NamedTuple

from .answers import Answers
from .reference import Reference

# What `generate` does where the model's generation config is silent.
_SHARED = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_NEW_TOKENS = 20
_ONLY_THEIRS = {
    **dict.fromkeys(("num_beams", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "bad_words_ids"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias"), None),
    **dict.fromkeys(("stop_strings", "penalty_alpha"), None),
}


class Difference(NamedTuple):
    name: str
    ours: object
    theirs: object


def default_differences(ours: Answers, generation_config: Any) -> list[Difference]:
    def theirs(name: str, default: Any = None) -> Any:
        value = getattr(generation_config, name, None)
        return default if value is None else value

    params, does_sample = ours.defaults, bool(theirs("do_sample"))
    values = {name: getattr(params, name) for name in _SHARED} | {"top_k": max(params.top_k, 0)}
    eos = theirs("eos_token_id", [])
    length = theirs("max_length") and f"{theirs('max_length')}, with the prompt"
    rows = [
        Difference("do_sample", params.temperature > 0, does_sample),
        *(
            Difference(
                name + ", if sampling" * (not does_sample), values[name], theirs(name, usual)
            )
            for name, usual in _SHARED.items()
        ),
        Difference(
            "repetition_penalty", params.repetition_penalty, theirs("repetition_penalty", 1)
        ),
        Difference(
            "new tokens", params.max_tokens, theirs("max_new_tokens", length or _NEW_TOKENS)
        ),
        Difference("stop tokens", ours.stop_ids, sorted(eos if isinstance(eos, list) else [eos])),
        *(
            Difference(name, "ignored", theirs(name))
            for name, neutral in _ONLY_THEIRS.items()
            if theirs(name) not in (None, neutral, [])
        ),
    ]
    return [row for row in rows if row.ours != row.theirs]


def tokenizer_notes(ours: Answers, reference: Reference) -> list[str]:
    if not (name := reference.class_that_differs([each.prompt.text for each in ours.each])):
        return []
    return [
        f"AutoTokenizer picks {name}, which gives some of these prompts other ids than the "
        "model's own tokenizer files do. Both sides had the files' ids."
    ]


def template_notes(ours: Answers, reference: Reference) -> list[str]:
    tokenizer = reference.tokenizer
    chat = next((each for each in ours.each if each.prompt.is_chat and not each.prompt.image), None)
    if not chat:
        has_template = ours.chat_template or tokenizer.chat_template
        return [] if has_template else ["The model has no chat template."]
    notes = []
    is_replaced = ours.chat_template and tokenizer.chat_template
    if is_replaced and reference.prompt_ids(chat.prompt, None) != chat.prompt_ids:
        notes.append("Both used --chat-template. The model's own template gives other ids.")
    added = tokenizer("").input_ids
    if added and chat.prompt_ids[: len(added)] == added:
        notes.append(
            f"The template writes {tokenizer.decode(added)!r}, and so does the tokenizer: code "
            "that renders a chat to text and then tokenises it gets that twice."
        )
    return notes


def rope_notes(reference: Reference) -> list[str]:
    note = (
        "Past the rope switch transformers was given the long factors, which the model's published "
        "code takes. Left to itself it keeps the short ones, and answers differently."
    )
    return [note] * reference.was_given_long_factors
