"""What a chat request asks of its reply: a constraint for the engine, and a reader for the text."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from ferrule.api.structured_outputs import StructuredOutputsParams
from ferrule.frontend.grammars import json_schema
from ferrule.frontend.inputs import Submission
from ferrule.frontend.replies import ANSWER, ReplyReader, ReplyReading
from ferrule.text.checks import InputError
from ferrule.text.prompts import TokensPrompt, require
from ferrule.text.replies.formats import Envelope, Json
from ferrule.text.replies.grammar import CallGrammar
from ferrule.text.replies.model_format import ModelFormat
from ferrule.text.replies.parser import Calling
from ferrule.text.replies.thinking import Thinking
from ferrule.text.schemas.masks import for_mask, is_lenient
from ferrule.text.schemas.structure import Schema

from . import costs
from .budget import Account
from .constraints import Constraint, read_constraint
from .intake import Intake
from .protocol import ChatBody
from .reply_checks import ReplyChecks
from .tools import ToolUse, read_tools


class ReplyPlan:
    """Making one checks the request's tools and constraint. All its samples share it."""

    def __init__(
        self, intake: Intake, account: Account, body: ChatBody, prompt: TokensPrompt
    ) -> None:
        self._intake, self._account = intake, account
        model_format, answer = intake.model_format(body), read_constraint(body)
        self.constraint = answer
        self.checks: ReplyChecks | None = None
        self._reading = ReplyReading(
            tokenizer=require(intake.tokenizer, "chat"),
            model_format=model_format,
            thinking=model_format.thinking_after(prompt["prompt_token_ids"]),
        )
        self._has_call_grammar = False
        if use := read_tools(body, model_format):
            self._look_for_calls(use, None if use.is_forced else answer)

    @property
    def is_plain(self) -> bool:
        return self._reading.is_plain

    def reader(self) -> ReplyReader:
        return self._reading.reader()

    def attach(self, submission: Submission) -> Submission:
        """Return the submission with what the engine and the detokenizer must know of the plan."""
        submission = self._intake.inputs.with_thinking(
            submission, self._reading.model_format, adds_to_grammar=not self._has_call_grammar
        )
        return self._reading.attach(submission)

    def _look_for_calls(self, use: ToolUse, answer: Constraint | None) -> None:
        """`answer` constrains a reply that has no call."""
        has_no_free_text = use.is_forced or bool(answer)
        self._reading = replace(
            self._reading,
            calling=Calling({x.name: x.schema for x in use.tools}, only_at_start=has_no_free_text),
            is_parallel=use.is_parallel,
            finish_reason="stop" if use.is_named else "tool_calls",
        )
        enforced = {x.name: x.schema for x in use.tools if x.is_strict or has_no_free_text}
        if answer:
            enforced[ANSWER] = _answer_schema(answer)
        if not (enforced or use.is_narrowed):
            return
        field = answer.field if answer else "tools"
        try:
            self._constrain(use, enforced, field, keeps_patterns=True)
        except InputError as error:
            with suppress(InputError):
                if "pattern" in str(enforced):
                    return self._constrain(use, enforced, field, keeps_patterns=False)
            raise error from None

    def _constrain(
        self, use: ToolUse, enforced: dict[str, Schema], field: str, *, keeps_patterns: bool
    ) -> None:
        model_format = self._reading.model_format
        custom = {tool.name for tool in use.tools if tool.has_grammar}
        masks = {
            name: for_mask(schema, keeps_patterns=keeps_patterns or name in custom)
            for name, schema in enforced.items()
        }
        schemas = {x.name: masks[x.name].schema if x.name in masks else None for x in use.tools}
        wanted = json.dumps([schemas, masks[ANSWER].schema if ANSWER in masks else None])
        grammar = _call_grammar(
            model_format,
            self._reading.thinking,
            self._intake.inputs.eos_token_ids,
            wanted,
            is_forced=use.is_forced,
            is_parallel=use.is_parallel,
        )
        self.constraint = Constraint(field, StructuredOutputsParams(grammar=grammar))
        self._has_call_grammar = True
        self._intake.check_grammar(self._account, self.constraint)

        # A mask enforces less of arguments that are no JSON.
        is_json = all(isinstance(x.arguments, Json | Envelope) for x in model_format.format.calls)
        checked = {
            name: schema
            for name, schema in enforced.items()
            if name not in custom
            and (masks[name].needs_check or not (is_json or name == ANSWER or is_lenient(schema)))
        }
        if checked:
            costs.charge_schema_checks(self._account, field)
            self.checks = ReplyChecks(self._intake.inputs.grammars.schema_checks(checked, field))
            self._reading = replace(self._reading, check=self.checks.add)


@lru_cache(8)
def _call_grammar(
    model_format: ModelFormat,
    thinking: Thinking,
    stop_ids: frozenset[int],
    wanted: str,
    *,
    is_forced: bool,
    is_parallel: bool,
) -> str:
    """An agent's tools come with each turn. `wanted` has their schemas and the answer's."""
    tools, answer = json.loads(wanted)
    lark = model_format.lark(stop_ids)
    writer = CallGrammar(model_format.format, thinking, tools, lark, is_parallel=is_parallel)
    return writer.forced(answer) if is_forced or answer else writer.free()


def _answer_schema(answer: Constraint) -> Schema:
    if (schema := json_schema(answer.params)) is None:
        raise InputError(
            f'{answer.field} can go with tool_choice="auto" only if it asks for JSON; send '
            'tool_choice="none"',
            answer.field,
        )
    return schema
