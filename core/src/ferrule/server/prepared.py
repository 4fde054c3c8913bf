"""A neutral request, checked, tokenised and paid for: all that the engine and a reply need."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ferrule.frontend.events import Parser
from ferrule.frontend.inputs import Submission
from ferrule.text.checks import ContextLengthError, InputError

from . import costs
from .budget import Account
from .intake import Intake
from .protocol import ChatBody, Generation
from .reply_checks import ReplyChecks
from .reply_plan import ReplyPlan
from .tools import check_tools


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    submissions: list[Submission]
    meter: costs.OutputMeter
    is_streamed: bool
    new_parser: Callable[[], Parser] | None = None
    checks: ReplyChecks | None = None


def prepare_chat(
    intake: Intake, account: Account, request_id: str, body: ChatBody, *, reserves_room: bool
) -> PreparedRequest:
    """If it `reserves_room`, a `max_tokens` that does not fit is refused, and else lowered."""
    check_tools(body)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs=true", "top_logprobs")
    limits = (body.max_completion_tokens, body.max_tokens)
    asked = next((limit for limit in limits if limit is not None), None)
    with intake.turn(account):
        prompt = intake.render(account, body)
    plan = ReplyPlan(intake, account, body, prompt)
    params = intake.params(
        account,
        body,
        1,
        intake.inputs.defaults.sampling.get("max_tokens") if asked is None else asked,
        plan.constraint,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
    )
    num_reserved = asked if asked and reserves_room else 0
    (submission,) = intake.submissions(account, request_id, body, [prompt], params, num_reserved)
    submission = plan.attach(submission if reserves_room else _within(intake.max_len, submission))
    prepared = prepare_prompts(intake, account, body, [submission], num_copies=1)
    if plan.is_plain:
        return prepared
    return replace(prepared, new_parser=plan.reader, checks=plan.checks)


def prepare_prompts(
    intake: Intake,
    account: Account,
    body: Generation,
    submissions: list[Submission],
    *,
    num_copies: int,
) -> PreparedRequest:
    """The reply has `num_copies` of what the request asks to know about each prompt."""
    with_ids, is_streamed = bool(body.return_token_ids), bool(body.stream)
    for submission in submissions:
        costs.charge_prompt_in_reply(
            account, submission, intake.tokenizer, with_ids=with_ids, num_copies=num_copies
        )
        costs.charge_routed_experts(account, submission, intake.max_len, intake.routed_bytes)
    meter = costs.OutputMeter(account, submissions, intake.max_model_len, is_streamed)
    return PreparedRequest(submissions, meter, is_streamed)


def _within(max_len: int, submission: Submission) -> Submission:
    request, prompt_len = submission.request, len(submission.request.prompt_ids)
    if (room := max_len - prompt_len) < 1:
        raise ContextLengthError(
            f"the prompt has {prompt_len} tokens and the KV cache holds {max_len - 1}; shorten "
            "the prompt, or enlarge the cache",
            "prompt",
            prompt_len + 1,
            max_len,
        )
    max_tokens = min(request.max_tokens or room, room)
    return replace(submission, request=replace(request, max_tokens=max_tokens))
