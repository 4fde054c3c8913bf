"""The formats that vLLM's parsers are named after, and those that a template shows only in part.

A name that stands for None selects whatever the model's template shows.
"""
# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

from dataclasses import replace

from .formats import CallFormat, Envelope, Literals, ReplyFormat, Span, Tagged

THINK = Span("<think>", "</think>")


def _calls(*calls: CallFormat) -> ReplyFormat:
    return ReplyFormat(calls=calls)


def _each(opening: str, closing: str) -> CallFormat:
    """Each call is a JSON object between its own markers."""
    return CallFormat(
        opening=f"{opening}\n",
        arguments=Envelope(),
        tail=f"\n{closing}",
        separator=f"\n{opening}\n",
    )


def _listed(opening: str, closing: str = "", envelope: Envelope | None = None) -> CallFormat:
    """The calls are a JSON list."""
    return CallFormat(
        opening=f"{opening} [ ".lstrip(),
        arguments=envelope or Envelope(),
        separator=", ",
        closing=f" ]{closing}",
        is_bare=not opening,
    )


def _in_section(section: Span, each: Span, head: str, tail: str = "") -> CallFormat:
    """Markers stand around each call, and around them all."""
    return CallFormat(
        opening=f"{section.opening}\n{each.opening}",
        head=head,
        tail=f"{tail}{each.closing}",
        separator=f"\n{each.opening}",
        closing=f"\n{section.closing}",
    )


def _functions(tag: str) -> ReplyFormat:
    """`<function=f><parameter=k>`. Models leave out the outer tag at times."""
    alone = CallFormat(
        opening="<function=",
        head="{name}>\n",
        arguments=Tagged("<parameter={key}>\n", "\n</parameter>"),
        tail="\n</function>",
        closing=f"\n</{tag}>",
    )
    opening, tail = f"<{tag}>\n{alone.opening}", alone.tail + alone.closing
    return _calls(
        replace(alone, opening=opening, tail=tail, separator=f"\n{opening}", closing=""), alone
    )


def _invokes(section: str, prefix: str = "", attribute: str = "") -> CallFormat:
    """`<invoke name="f"><parameter name="k">`."""
    each = Span(f'<{prefix}invoke name="', f"\n</{prefix}invoke>")
    parameter = Tagged(f'<{prefix}parameter name="{{key}}"{attribute}>', f"</{prefix}parameter>")
    format = _in_section(Span(f"<{section}>", f"</{section}>"), each, '{name}">\n')
    return replace(format, arguments=parameter)


def _pythonic(opening: str, closing: str, separator: str = ", ") -> CallFormat:
    return CallFormat(
        opening=opening,
        head="{name}(",
        arguments=Literals(),
        tail=")",
        separator=separator,
        closing=closing,
        is_bare=opening == "[",
    )


def _gemma(opening: str, closing: str, quote: str) -> CallFormat:
    return CallFormat(
        opening=opening,
        head="call:{name}{",
        arguments=Literals("{key}:", ",", quote),
        tail=f"}} {closing}",
        separator=opening,
    )


def _dsml(section: str, gap: str = "") -> ReplyFormat:
    return _calls(_invokes(f"｜DSML｜{section}", f"｜DSML｜{gap}", ' string="{type}"'))


def _messages(restart: str, end: str, last: str, *calls: CallFormat) -> tuple[CallFormat, ...]:
    """Each call is a message of its own."""
    return tuple(
        replace(call, separator=end + restart + call.opening, closing=last, is_bare=True)
        for call in calls
    )


_BARE_JSON = CallFormat(arguments=Envelope(), separator="\n", is_bare=True)
PLAIN = _calls(_BARE_JSON)
"""For a model whose own format is not known."""

_HERMES = _calls(_each("<tool_call>", "</tool_call>"))
_LLAMA_CALL = replace(_BARE_JSON, arguments=Envelope(arguments_key="parameters"), separator="; ")
_LLAMA = _calls(
    _LLAMA_CALL,
    replace(_LLAMA_CALL, opening="<|python_tag|>", is_bare=False),
)
_MISTRAL_CALL = CallFormat(opening="[TOOL_CALLS]", head="{name}[ARGS]", separator="[TOOL_CALLS]")
_MISTRAL = ReplyFormat(
    calls=(
        _MISTRAL_CALL,
        replace(_MISTRAL_CALL, head="{name}[CALL_ID]{any}[ARGS]"),
        replace(_MISTRAL_CALL, head="{name}"),
        _listed("[TOOL_CALLS]", envelope=Envelope(id_key="id")),
    ),
    call_ids="short",
)
_QWEN3_CODER = _functions("tool_call")
_GLM = _calls(
    CallFormat(
        opening="<tool_call>",
        head="{name}\n",
        arguments=Tagged("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
        tail="\n</tool_call>",
        separator="\n<tool_call>",
    )
)
_DEEPSEEK_SECTION = Span("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_DEEPSEEK_CALL = Span("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>")
_KIMI_K2 = ReplyFormat(
    calls=(
        _in_section(
            Span("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
            Span("<|tool_call_begin|> functions.", " <|tool_call_end|>"),
            "{name}:{any}<|tool_call_argument_begin|>",
        ),
    ),
    call_ids="indexed",
)
_KIMI_K3_CALL = _in_section(
    Span("<|open|>tools<|sep|>", "<|close|>tools<|sep|><|close|>message<|sep|>"),
    Span('<|open|>call tool="', "<|close|>call<|sep|>"),
    '{name}" index="{any}"<|sep|>',
)
_KIMI_K3_ARGUMENT = Tagged(
    '<|open|>argument key="{key}" type="{type}"<|sep|>', "<|close|>argument<|sep|>", ""
)
_KIMI_K3 = ReplyFormat(
    calls=(replace(_KIMI_K3_CALL, arguments=_KIMI_K3_ARGUMENT),),
    reasoning=Span("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    text=Span("<|open|>response<|sep|>", "<|close|>response<|sep|><|close|>message<|sep|>"),
)
_COHERE_3 = ReplyFormat(
    calls=(
        _listed(
            "<|START_ACTION|>",
            "<|END_ACTION|>",
            Envelope("tool_name", "parameters", "tool_call_id", is_id_first=True),
        ),
    ),
    reasoning=Span("<|START_THINKING|>", "<|END_THINKING|>"),
    text=Span("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
)
_COHERE_4 = replace(_COHERE_3, text=Span("<|START_TEXT|>", "<|END_TEXT|>"))
_ASSISTANT = "<|start|>assistant"
_HARMONY = ReplyFormat(
    calls=_messages(
        _ASSISTANT,
        "<|end|>",
        "<|call|>",
        *(
            CallFormat(opening=opening, head=f"{{name}}{middle}<|message|>")
            for opening, middle in (
                ("<|channel|>commentary to=functions.", " <|constrain|> {any}"),
                ("<|channel|>commentary to=functions.", " {any}"),
                ("<|channel|>analysis to=functions.", " <|constrain|> {any}"),
                ("<|channel|>analysis to=functions.", " {any}"),
                (" to=functions.", "<|channel|>{any} <|constrain|> {any}"),
                (" to=functions.", "<|channel|>{any} {any}"),
            )
        ),
    ),
    reasoning=Span("<|channel|>analysis<|message|>", "<|end|>"),
    text=Span("<|channel|>final<|message|>", "<|end|>"),
    other_text_openings=(
        "<|channel|>commentary<|message|>",
        "<|channel|>final <|constrain|> {any}<|message|>",
    ),
    restart=_ASSISTANT,
)
_MUSE_CALL = _invokes("atem:function_calls", "atem:")
_MUSE = ReplyFormat(
    calls=_messages(
        _ASSISTANT,
        "<|eom|>",
        "<|eot|>",
        replace(
            _MUSE_CALL,
            opening=" to=",
            head=f"{{name}}<|message|>{_MUSE_CALL.opening}{_MUSE_CALL.head}",
            tail=_MUSE_CALL.tail + _MUSE_CALL.closing,
        ),
    ),
    reasoning=Span(" to=self<|message|>", "<|eom|>"),
    text=Span(" to=user<|message|>", "<|eom|>"),
    restart=_ASSISTANT,
)
_INKLING = ReplyFormat(
    calls=_messages(
        "<|message_model|>",
        "",
        "",
        CallFormat(
            head="{any}<|content_invoke_tool_json|>",
            arguments=Envelope(arguments_key="args"),
            tail="<|end_message|>",
        ),
    ),
    reasoning=Span("<|content_thinking|>", "<|end_message|>"),
    text=Span("<|content_text|>", "<|end_message|>"),
    restart="<|message_model|>",
)
_SOLAR = ReplyFormat(
    calls=(
        _in_section(
            Span("<|tool_calls|>", "<|calls|>"),
            Span("<|tool_call:begin|>", "<|tool_call:end|>"),
            "{any}<|tool_call:name|>{name}<|tool_call:args|>",
        ),
    ),
    reasoning=Span("<|think|>", "<|end|>"),
    text=Span("<|content|>", "<|end|>"),
    restart="<|begin|>assistant",
)
_FUNCTIONARY = ReplyFormat(
    calls=_messages(">>>", "", "", CallFormat(head="{name}\n")),
    text=Span("all\n", ""),
    restart=">>>",
)
_GEMMA_4 = ReplyFormat(
    calls=(_gemma("<|tool_call>", "<tool_call|>", '<|"|>'),),
    reasoning=Span("<|channel>thought", "<channel|>"),
)
_MINIMAX = "]<]minimax[>["
_MINIMAX_M3_CALL = _in_section(
    Span(f"{_MINIMAX}<tool_call>", f"{_MINIMAX}</tool_call>"),
    Span(f'{_MINIMAX}<invoke name="', f"{_MINIMAX}</invoke>"),
    '{name}">',
)
_MINICPM = CallFormat(
    opening='<function name="',
    head='{name}">',
    arguments=Tagged('<param name="{key}">', "</param>", "", Span("<![CDATA[", "]]>")),
    tail="</function>",
    separator='\n<function name="',
)
_PLAMO = ReplyFormat(
    calls=(
        _in_section(
            Span("<|plamo:begin_tool_requests:plamo|>", "<|plamo:end_tool_requests:plamo|>"),
            Span("<|plamo:begin_tool_request:plamo|>", "<|plamo:end_tool_request:plamo|>"),
            "<|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
            "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
            "<|plamo:end_tool_arguments:plamo|>",
        ),
    ),
    reasoning=Span("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
)
_STEP_3_CALL = _in_section(
    Span("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>"),
    Span(
        '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="', "\n<｜tool_call_end｜>"
    ),
    '{name}">\n',
    "\n</steptml:invoke>",
)

TOOL_CALL_PARSERS: dict[str, ReplyFormat | None] = {
    **dict.fromkeys(("hermes", "qwen3_json", "granite4", "ernie45", "ripple"), _HERMES),
    **dict.fromkeys(("llama3_json", "llama4_json"), _LLAMA),
    "mistral": _MISTRAL,
    **dict.fromkeys(
        (
            "qwen3_coder",
            "qwen3_xml",
            "qwen4",
            "mimo",
            "step3p5",
            "step5",
            "granite_toolcall_parser",
        ),
        _QWEN3_CODER,
    ),
    "seed_oss": _functions("seed:tool_call"),
    **dict.fromkeys(("zaya", "zaya_xml"), _functions("zyphra_tool_call")),
    **dict.fromkeys(("glm45", "glm47", "ling3", "poolside_v1"), _GLM),
    "deepseek_v3": _calls(
        _in_section(
            _DEEPSEEK_SECTION, _DEEPSEEK_CALL, "function<｜tool▁sep｜>{name}\n```json\n", "\n```"
        )
    ),
    "deepseek_v31": _calls(_in_section(_DEEPSEEK_SECTION, _DEEPSEEK_CALL, "{name}<｜tool▁sep｜>")),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml(" calls", " "),
    "minimax_m2": _calls(_invokes("minimax:tool_call")),
    "minimax_m3": _calls(
        replace(
            _MINIMAX_M3_CALL, arguments=Tagged(f"{_MINIMAX}<{{key}}>", f"{_MINIMAX}</{{key}}>", "")
        )
    ),
    "dots": _calls(_invokes("dots_function_call")),
    "step3": _calls(replace(_STEP_3_CALL, arguments=_invokes("", "steptml:").arguments)),
    "minicpm5": _calls(_MINICPM),
    "kimi_k2": _KIMI_K2,
    "kimi_k3": _KIMI_K3,
    "cohere_command3": _COHERE_3,
    "cohere_command4": _COHERE_4,
    "openai": _HARMONY,
    **dict.fromkeys(("muse", "muse_glimmer", "musespark"), _MUSE),
    "inkling": _INKLING,
    "gemma4": _GEMMA_4,
    "functiongemma": _calls(_gemma("<start_function_call>", "<end_function_call>", "<escape>")),
    "plamo3": _PLAMO,
    "lfm2": _calls(_pythonic("<|tool_call_start|> [", "]<|tool_call_end|>")),
    "olmo3": _calls(_pythonic("<function_calls>", "</function_calls>", "\n")),
    **dict.fromkeys(
        ("pythonic", "llama4_pythonic"),
        _calls(_pythonic("[", "]"), _pythonic("<|python_start|> [", "]<|python_end|>")),
    ),
    "apertus": _calls(
        CallFormat(
            opening='<|tools_prefix|> [ {"',
            head='{name}": ',
            tail="}",
            separator=', {"',
            closing="]<|tools_suffix|>",
        )
    ),
    "granite": _calls(_listed("<|tool_call|>"), _listed("<tool_call>")),
    "granite-20b-fc": _calls(_each("<function_call>", "")),
    "hunyuan_a13b": _calls(_listed("<tool_calls>", "</tool_calls>")),
    "internlm": _calls(_each("<|action_start|><|plugin|>", "<|action_end|>")),
    "longcat": _calls(_each("<longcat_tool_call>", "</longcat_tool_call>")),
    "phi4_mini_json": _calls(replace(_listed("functools"), opening="functools[")),
    "xlam": _calls(_listed(""), _listed("[TOOL_CALLS]"), _listed("<tool_call>", "\n</tool_call>")),
    **dict.fromkeys(("hf", "beam", "ergo", "gigachat3", "hy_v3", "hy_v4", "k2_horizon"), None),
}

REASONING_PARSERS: dict[str, ReplyFormat | None] = {
    **dict.fromkeys(
        (
            *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "qwen3", "qwen4"),
            *("glm45", "glm47", "granite_thinking_parser", "holo2", "kimi_k2", "ling3", "mimo"),
            *("minicpmv", "minimax_m2", "minimax_m2_append_think", "nemotron_v3", "olmo3"),
            *("poolside_v1", "ripple", "step3", "step3p5", "step5", "zaya"),
        ),
        ReplyFormat(reasoning=THINK),
    ),
    "ernie45": ReplyFormat(reasoning=THINK, text=Span("<response>\n", "</response>")),
    "hunyuan_a13b": ReplyFormat(reasoning=THINK, text=Span("<answer>\n", "</answer>")),
    "granite": ReplyFormat(reasoning=Span("Here is my thought process:", "Here is my response:")),
    "minimax_m3": ReplyFormat(reasoning=Span("<mm:think>", "</mm:think>")),
    "mistral": ReplyFormat(reasoning=Span("[THINK]", "[/THINK]")),
    "seed_oss": ReplyFormat(reasoning=Span("<seed:think>", "</seed:think>")),
    "openai_gptoss": _HARMONY,
    **{
        name: TOOL_CALL_PARSERS[name]
        for name in (
            *("cohere_command3", "cohere_command4", "gemma4", "inkling", "kimi_k3", "plamo3"),
            *("muse", "muse_glimmer", "musespark"),
        )
    },
    **dict.fromkeys(("hf", "beam", "ergo", "hy_v3", "hy_v4", "k2_horizon"), None),
}

FORMATS = tuple(dict.fromkeys(filter(None, (*TOOL_CALL_PARSERS.values(), _SOLAR, _FUNCTIONARY))))
"""All that have calls. Where several fit a template, the first is meant."""

OTHER_REASONING = (
    Span("[THINK]", "[/THINK]"),
    Span("<|inner_prefix|>", "<|inner_suffix|>"),
    Span("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)
"""Markers that are no pair of tags."""
