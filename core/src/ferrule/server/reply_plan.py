"""What a chat request asks of its reply: a constraint for the engine, and a reader for the text."""

from dataclasses import replace

from ferrule.api.outputs import CompletionOutput
from ferrule.frontend.inputs import Submission
from ferrule.text import reasoning
from ferrule.text.markers import special_ids
from ferrule.text.prompts import TokensPrompt, require
from ferrule.text.reasoning import Thinking
from ferrule.text.replies.pieces import Arguments, CallEnd, CallStart, Piece, Reasoning, Text
from ferrule.text.reply_parser import ReplyParser

from .budget import Account
from .constraints import read_constraint
from .history import new_call_id
from .intake import Intake
from .protocol import ChatBody
from .tools import ToolUse, read_tools


class ReplyPlan:
    """Making one checks the request's tools and constraint. All its samples share it."""

    def __init__(
        self, intake: Intake, account: Account, body: ChatBody, prompt: TokensPrompt
    ) -> None:
        self._intake, self._tokenizer = intake, require(intake.tokenizer, "chat")
        answer = read_constraint(body)
        self._tools = read_tools(body, intake.args, self._tokenizer, answer)
        self.constraint = self._tools.constraint if self._tools else answer
        self._thinking = Thinking.OVER

    def attach(self, submission: Submission) -> Submission:
        """Return the submission with what the engine and the detokenizer must know of the plan."""
        self._thinking = self._intake.inputs.grammars.thinking_after(submission.request.prompt_ids)
        markers = self._tools.calling.format.markers if self._tools else []
        markers += () if self._thinking is Thinking.OVER else (reasoning.OPENING, reasoning.CLOSING)
        return replace(submission, marker_ids=special_ids(self._tokenizer, markers))

    @property
    def is_plain(self) -> bool:
        """Whether a reader would give the text and the finish reason back as they are."""
        return not self._tools and self._thinking is Thinking.OVER

    def reader(self) -> "ReplyReader":
        return ReplyReader(self._thinking, self._tools)


class ReplyReader:
    """Reads one sample, streamed or whole, with the same result."""

    def __init__(self, thinking: Thinking, tools: ToolUse | None) -> None:
        self._parser = ReplyParser(thinking, tools.calling if tools else None)
        self._tools, self._is_in_call = tools, False
        self.finish_reason: str | None = None
        self.num_reasoning_tokens = 0

    def add(self, sample: CompletionOutput) -> list[Piece]:
        found = self._parser.add(sample.text, is_last=sample.finished())
        pieces: list[Piece] = []
        if found.reasoning:
            pieces.append(Reasoning(found.reasoning))
            self.num_reasoning_tokens += len(sample.token_ids)
        if found.content:
            pieces += [*self._end_call(True), Text(found.content)]
        for call in found.calls:
            assert self._tools
            if self._tools.is_parallel or not call.index:
                if call.name:
                    call_id = new_call_id(self._tools.calling.format)
                    pieces += [*self._end_call(True), CallStart(call.name, call_id)]
                    self._is_in_call = True
                pieces.append(Arguments(call.arguments))
        self.finish_reason = sample.finish_reason
        if sample.finished():
            pieces += self._end_call(sample.finish_reason == "stop")
        if self._tools and self._parser.num_calls and sample.finish_reason == "stop":
            self.finish_reason = self._tools.finish_reason
        return pieces

    def _end_call(self, is_whole: bool) -> list[Piece]:
        was_in_call, self._is_in_call = self._is_in_call, False
        return [CallEnd(is_whole)] * was_in_call
